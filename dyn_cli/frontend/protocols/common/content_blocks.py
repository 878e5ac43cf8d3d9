"""One answer as a row of blocks, which is how Responses and Anthropic's Messages show it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dyn_cli.core.request import Delta
from dyn_cli.processing.parsers.reader import MalformedOutput
from dyn_cli.processing.parsers.values import load_json

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class ContentBlock:
    index: int
    kind: Kind
    name: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)
    cut_off: bool = False

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)

    @property
    def is_broken_call(self) -> bool:
        """Once it is closed. The model's own markup then follows as text."""
        try:
            return self.kind == "call" and not isinstance(load_json(self.text), dict)
        except MalformedOutput:
            return True


class Step(NamedTuple):
    action: Literal["open", "grow", "close"]
    block: ContentBlock


class ContentBlocks:
    def __init__(self, call_id: Callable[[int], str]) -> None:
        self.all: list[ContentBlock] = []
        self.last = Delta([])
        self.reasoning_tokens = 0
        """Up to the last delta that had reasoning."""
        self._tokens = 0
        self._call_id = call_id
        self._calls: dict[int, ContentBlock] = {}

    def take(self, delta: Delta) -> Iterator[Step]:
        """A block has changed by the time of its step, and no further."""
        self.last = delta
        self._tokens += len(delta.token_ids)
        if delta.reasoning:
            self.reasoning_tokens = self._tokens
            yield from self._write("reasoning", delta.reasoning)
        if delta.content:
            yield from self._write("text", delta.content)
        for call in delta.tool_calls:
            if call.index not in self._calls:
                block = ContentBlock(
                    len(self.all), "call", call.name or "", self._call_id(call.index)
                )
                self._calls[call.index] = block
                yield from self._open(block)
            if call.arguments:
                self._calls[call.index].pieces.append(call.arguments)
                yield Step("grow", self._calls[call.index])
        if delta.finish:
            if not self.all:  # clients index the first
                yield from self._open(ContentBlock(0, "text"))
            self.all[-1].cut_off = delta.finish == "length"
            yield Step("close", self.all[-1])

    def _write(self, kind: Kind, text: str) -> Iterator[Step]:
        if not self.all or self.all[-1].kind != kind:
            yield from self._open(ContentBlock(len(self.all), kind))
        self.all[-1].pieces.append(text)
        yield Step("grow", self.all[-1])

    def _open(self, block: ContentBlock) -> Iterator[Step]:
        if self.all:
            yield Step("close", self.all[-1])
        self.all.append(block)
        yield Step("open", block)
