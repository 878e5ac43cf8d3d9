"""Assembles the parsers' findings into deltas, in the order in which the model wrote them.

A `Delta` has one field each for reasoning, content and tool calls, so it cannot show which came
first. When an engine step changes from one of these kinds to another, for example by ending a tool
call and beginning a sentence, the step becomes one delta for each kind.
"""

from abc import ABC, abstractmethod
from typing import Literal

from dyn_cli.core.request import Delta, FinishReason, ToolCallDelta, join_deltas
from dyn_cli.processing.parsers.reader import MalformedOutput
from dyn_cli.processing.parsers.values import load_json

_OutputKind = Literal["reasoning", "content", "tool_calls"]


class OutputStream(ABC):
    """An `Answer` that can also report the order of its reasoning, content and tool calls.

    This is a base class, not a protocol, so that a plug-in cannot match it by accident. A wrapper
    that overrides `push` and forwards everything else must still have its own `push` called.
    """

    @abstractmethod
    def push_ordered(self, token_ids: list[int], finish: FinishReason | None) -> list[Delta]:
        """Process one engine step, and return its deltas in order: always at least one.

        Only the last delta has token ids (all that the step used), `finish` and `stop_string`.
        """

    def push(self, token_ids: list[int], finish: FinishReason | None) -> Delta:
        """Process one engine step, and return a single delta, as the public `Answer` does."""
        deltas = self.push_ordered(token_ids, finish)
        return deltas[0] if len(deltas) == 1 else join_deltas(deltas)


class DeltaBuilder:
    """Collects one sequence's parsed output, and hands it out as deltas after each engine step."""

    def __init__(self) -> None:
        self._kind: _OutputKind = "content"
        self._text: list[str] = []
        self._call_pieces: list[ToolCallDelta] = []
        self._completed: list[Delta] = []  # The current step's deltas before its latest change.
        # The argument pieces of every call in the sequence, for the check at its end.
        self._arguments: list[list[str]] = []

    def add_content(self, text: str) -> None:
        if text:
            if self._kind != "content":
                self._change_kind("content")
            self._text.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            if self._kind != "reasoning":
                self._change_kind("reasoning")
            self._text.append(text)

    def begin_call(self, name: str) -> None:
        if self._kind != "tool_calls":
            self._change_kind("tool_calls")
        self._call_pieces.append(ToolCallDelta(len(self._arguments), name))
        self._arguments.append([])

    def add_arguments(self, text: str, index: int = -1) -> None:
        """Add to the JSON arguments of a call that has begun, by default the latest one."""
        if not (text and self._arguments):
            return
        index %= len(self._arguments)
        self._arguments[index].append(text)
        if self._text:
            # An engine's parser reports text and arguments side by side, in no order. The call
            # began before this text did, so the rest of the call goes before the text too.
            pieces = self._get_call_pieces_before_text()
        else:
            self._kind, pieces = "tool_calls", self._call_pieces
        if pieces and pieces[-1].index == index:
            pieces[-1].arguments += text
        else:
            pieces.append(ToolCallDelta(index, None, text))

    def take_deltas(
        self, token_ids: list[int], finish: FinishReason | None, stop_string: str | None = None
    ) -> list[Delta]:
        """End the current step, which used `token_ids`, and return its deltas in order."""
        if stop_string:
            finish = "stop"
        if finish == "stop" and self._arguments:
            finish = self._finish_calls()
        last = self._take_delta(token_ids)
        last.finish, last.stop_string = finish, stop_string
        if not self._completed:
            return [last]
        completed, self._completed = self._completed, []
        return [*completed, last]

    def _change_kind(self, kind: _OutputKind) -> None:
        if self._text or self._call_pieces:
            self._completed.append(self._take_delta([]))
        self._kind = kind

    def _take_delta(self, token_ids: list[int]) -> Delta:
        if self._kind == "tool_calls":
            pieces, self._call_pieces = self._call_pieces, []
            return Delta(token_ids, tool_calls=pieces)
        text = "".join(self._text)
        self._text.clear()
        return (
            Delta(token_ids, text) if self._kind == "content" else Delta(token_ids, reasoning=text)
        )

    def _get_call_pieces_before_text(self) -> list[ToolCallDelta]:
        if not (self._completed and self._completed[-1].tool_calls):
            self._completed.append(Delta([]))
        return self._completed[-1].tool_calls

    def _finish_calls(self) -> FinishReason:
        """Give `{}` to each call that has no arguments, and return the finish reason."""
        for index, pieces in enumerate(self._arguments):
            if not pieces:
                self.add_arguments("{}", index)
        # A client runs every call of a response that ends with `tool_calls`, so all must be valid.
        return "tool_calls" if all(map(_is_json_object, self._arguments)) else "stop"


def _is_json_object(pieces: list[str]) -> bool:
    try:
        return isinstance(load_json("".join(pieces)), dict)
    except MalformedOutput:
        return False
