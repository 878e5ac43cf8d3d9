"""A cursor over text that is still arriving.

Scanners are generators that read through it as if the whole text were there, and yield when they
need more. So each character is looked at once, and chunking cannot change what they find.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

from dyn_cli.processing.parsers.stop_strings import partial_match_start

T = TypeVar("T")
Scan = Generator[None, None, T]
TextSink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class MalformedOutput(Exception):
    """The text is not what the format says comes next."""


class Reader:
    def __init__(self, scanner: "Callable[[Reader], Scan[None]]") -> None:
        self._text = ""
        self._at = 0
        self._record: list[str] | None = None
        self._ended = False
        self.cut_off = False
        """The text ended at a token limit, and not where the model meant it to."""
        self._scan = scanner(self)

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0
        next(self._scan, None)

    def end(self, *, cut_off: bool) -> None:
        self._ended, self.cut_off = True, cut_off
        next(self._scan, None)

    @property
    def exhausted(self) -> bool:
        return self._ended and self._at == len(self._text)

    def start_recording(self) -> None:
        """Keeps what is read from here on, in case it turns out to be no markup after all."""
        self._record = []

    def stop_recording(self) -> str:
        record, self._record = self._record, None
        return "".join(record or ())

    def peek(self) -> Scan[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def character(self) -> Scan[str]:
        return self._advance(self._at + len((yield from self.peek())))

    def sees(self, literal: str) -> Scan[bool]:
        """Whether `literal` is next. Its beginning counts, if the text was cut off there."""
        while len(ahead := self._text[self._at : self._at + len(literal)]) < len(literal):
            if not literal.startswith(ahead):
                return False
            if self._ended:
                return bool(ahead) and self.cut_off
            yield
        return ahead == literal

    def take(self, literal: str) -> Scan[bool]:
        if found := (yield from self.sees(literal)):
            self._advance(min(self._at + len(literal), len(self._text)))
        return found

    def accept(self, literal: str) -> Scan[bool]:
        """`take`, after any white space."""
        yield from self.space()
        return (yield from self.take(literal))

    def expect(self, *literals: str) -> Scan[None]:
        for literal in literals:
            if not (yield from self.accept(literal)):
                raise MalformedOutput

    def space(self) -> Scan[str]:
        return (yield from self.word(_SPACE))

    def word(self, characters: re.Pattern[str]) -> Scan[str]:
        parts: list[str] = []
        yield from self.span(characters, parts.append)
        return "".join(parts)

    def span(self, characters: re.Pattern[str], sink: TextSink) -> Scan[None]:
        """Streams a run of characters. The pattern must be one class with a star."""
        while True:
            run = characters.match(self._text, self._at)
            assert run is not None
            sink(self._advance(run.end()))
            if self._at < len(self._text) or self._ended:
                return
            yield

    def until(self, markers: tuple[str, ...], sink: TextSink) -> Scan[str | None]:
        """Streams the text before the first marker and reads past it. None if there is none."""
        while True:
            safe = len(self._text)
            if not self._ended:
                starts = (partial_match_start(self._text, marker) for marker in markers)
                safe = max(self._at, min(starts, default=safe))
            found = _any_of(markers).search(self._text, self._at) if markers else None
            if found and found.start() <= safe:
                sink(self._advance(found.start()))
                return self._advance(found.end())
            sink(self._advance(safe))
            if self._ended:
                return None
            yield

    def _advance(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self._record is not None:
            self._record.append(text)
        return text


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))
