"""Follows a sequence's raw text, to tell whether the model is inside its reasoning block.

A postprocessor cannot say that: it holds text back, and it may be an engine's or a user's.
"""

from typing import Literal

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.processing.parsers.formats import resolve_reasoning_format
from dyn_cli.processing.parsers.reasoning import HarmonyFormat, ThinkTagFormat
from dyn_cli.processing.parsers.stop_strings import find_partial_match
from dyn_cli.worker.handles import PostprocessorHandle


def find_reasoning_format(
    card: ModelCard, postprocessor: PostprocessorHandle, param: str
) -> ThinkTagFormat | HarmonyFormat | None:
    """Return the model's reasoning format, or None if the model does not reason.

    If the model reasons between unknown markers, raise `InvalidRequest` for the field `param`.
    """
    known_format = resolve_reasoning_format(card)
    if known_format or not card.reasoning_parser:
        return known_format
    markers = postprocessor.get_reasoning_markers()
    if markers:
        return ThinkTagFormat(names=(), open=markers[0], close=markers[1])
    if card.output_format.reasoning:
        return ThinkTagFormat.from_markup(card.output_format.reasoning)
    raise InvalidRequest(
        f"{param} cannot be enforced: dyn cannot tell where the reasoning ends for "
        f"--reasoning-parser {card.reasoning_parser}. Start dyn with another reasoning parser, or "
        "with none.",
        param,
    )


class ReasoningTracker:
    """Finds the reasoning block at the start of a sequence's text, which arrives in pieces."""

    def __init__(
        self, open_marker: str, close_marker: str, *, is_open: bool, may_reopen: bool = False
    ) -> None:
        """`may_reopen` says that `open_marker` begins a block anywhere in the text."""
        self._open = open_marker
        self._close = close_marker
        self._may_reopen = may_reopen
        self._phase: Literal["before", "inside", "after"] = "inside" if is_open else "before"
        self.held = ""
        """The end of the text so far, if the next text decides whether it is a marker."""
        self.num_closed = 0
        """The number of blocks that have ended."""

    @property
    def is_inside(self) -> bool:
        return self._phase == "inside"

    @property
    def is_over(self) -> bool:
        """Whether no further text can be reasoning."""
        return self._phase == "after" and not self._may_reopen

    def feed(self, text: str) -> tuple[str, str]:
        """Split the next text into reasoning with its markers, and the rest. `held` is left out."""
        text, self.held = self.held + text, ""
        reasoning = rest = ""
        if self._phase == "before":
            start = text.lstrip()
            if start.startswith(self._open):
                self._phase, end = "inside", len(text) - len(start) + len(self._open)
                reasoning, text = text[:end], text[end:]
            elif self._open.startswith(start):
                self.held, text = text, ""
            else:
                self._phase = "after"
        while text and not self.is_over:
            marker = self._close if self.is_inside else self._open
            before, found, text = text.partition(marker)
            if not found:
                end = find_partial_match(before, marker)
                before, self.held = before[:end], before[end:]
            if self.is_inside:
                reasoning += before + found
            else:
                reasoning, rest = reasoning + found, rest + before
            if found:
                self.num_closed += self.is_inside
                self._phase = "after" if self.is_inside else "inside"
        return reasoning, rest + text
