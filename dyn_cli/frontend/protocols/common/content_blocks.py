"""Groups a sequence's deltas into the content blocks of the Responses and Messages APIs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dyn_cli.core.request import Delta, ToolCallDelta
from dyn_cli.processing.parsers.reader import MalformedOutput
from dyn_cli.processing.parsers.values import load_json

BlockKind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class ContentBlock:
    """A run of reasoning, a run of text, or one tool call."""

    index: int
    kind: BlockKind
    name: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)
    is_incomplete: bool = False
    """Whether the block was cut off, or is a call with invalid arguments. Set when it closes."""

    @property
    def text(self) -> str:
        """The block's text so far. For a call, that is the JSON of its arguments."""
        return "".join(self.pieces)

    @property
    def is_invalid_call(self) -> bool:
        """Whether this is a call whose arguments so far are not a JSON object.

        dyn's parser follows a malformed call with the model's own markup, as text.
        """
        try:
            return self.kind == "call" and not isinstance(load_json(self.text), dict)
        except MalformedOutput:
            return True


class BlockEvent(NamedTuple):
    """One change to a block. After `append`, the new text is `block.pieces[-1]`."""

    action: Literal["open", "append", "close"]
    block: ContentBlock


class ContentBlocks:
    """Builds one sequence's blocks, and reports each change as a `BlockEvent`.

    A block closes when the next one opens. The exception is a call whose arguments are not valid
    JSON yet: more of them may still arrive, so it closes when the sequence finishes.
    """

    def __init__(self, get_call_id: Callable[[int], str]) -> None:
        self.blocks: list[ContentBlock] = []
        self.last_delta = Delta([])
        self._get_call_id = get_call_id
        self._calls: dict[int, ContentBlock] = {}
        self._unfinished_calls: list[ContentBlock] = []

    def try_append(self, delta: Delta) -> ContentBlock | None:
        """Apply a delta and return the last block, if the delta only adds one piece to that block.

        Nearly every delta does. `add` would report one `append`, and take several times as long.
        """
        if delta.finish or not self.blocks:
            return None
        block, calls = self.blocks[-1], delta.tool_calls
        if not calls:
            is_reasoning = block.kind == "reasoning"
            piece = delta.reasoning if is_reasoning else delta.content
            if block.kind == "call" or (delta.content if is_reasoning else delta.reasoning):
                return None
        elif len(calls) == 1 and not (delta.content or delta.reasoning):
            piece = calls[0].arguments if self._calls.get(calls[0].index) is block else ""
        else:
            return None
        if not piece:
            return None
        block.pieces.append(piece)
        return block

    def add(self, delta: Delta) -> Iterator[BlockEvent]:
        """Apply a delta lazily: at each event, the blocks have changed up to that event only.

        A plug-in's delta may mix text and calls, and does not record their order. The rest of a
        call that has begun must come first, and new calls are taken to come last.
        """
        self.last_delta = delta
        new_calls = delta.tool_calls
        if new_calls:
            new_calls = [call for call in new_calls if call.index not in self._calls]
            for call in delta.tool_calls:
                if call.index in self._calls:
                    yield from self._add_call(call)
        if delta.reasoning:
            yield from self._add_text("reasoning", delta.reasoning)
        if delta.content:
            yield from self._add_text("text", delta.content)
        for call in new_calls:
            yield from self._add_call(call)
        if delta.finish:
            yield from self._finish(is_cut_off=delta.finish == "length")

    def mark_interrupted(self) -> None:
        """Mark the blocks that are still open as incomplete, because the sequence has failed."""
        for block in (*self._unfinished_calls, *self.blocks[-1:]):
            block.is_incomplete = True

    def _add_text(self, kind: BlockKind, text: str) -> Iterator[BlockEvent]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(ContentBlock(len(self.blocks), kind))
        self.blocks[-1].pieces.append(text)
        yield BlockEvent("append", self.blocks[-1])

    def _add_call(self, call: ToolCallDelta) -> Iterator[BlockEvent]:
        block = self._calls.get(call.index)
        if block is None:
            call_id = self._get_call_id(call.index)
            block = ContentBlock(len(self.blocks), "call", call.name or "", call_id)
            self._calls[call.index] = block
            yield from self._open(block)
        if call.arguments:
            block.pieces.append(call.arguments)
            yield BlockEvent("append", block)

    def _open(self, block: ContentBlock) -> Iterator[BlockEvent]:
        if self.blocks:
            previous = self.blocks[-1]
            if previous.is_invalid_call:
                self._unfinished_calls.append(previous)
            else:
                yield BlockEvent("close", previous)
        self.blocks.append(block)
        yield BlockEvent("open", block)

    def _finish(self, *, is_cut_off: bool) -> Iterator[BlockEvent]:
        if not self.blocks:  # clients index the first block without checking that there is one
            yield from self._open(ContentBlock(0, "text"))
        last = self.blocks[-1]
        last.is_incomplete = is_cut_off
        # Messages cannot start a call inside another block, so open text must close first.
        calls = self._unfinished_calls
        for block in (*calls, last) if last.kind == "call" else (last, *calls):
            block.is_incomplete |= block.is_invalid_call
            yield BlockEvent("close", block)
