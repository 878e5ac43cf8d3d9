"""A cursor over text that is still arriving.

A parser is written as a *scan*: a generator that reads through a `TextReader` as if the whole text
were already there. Each read is a `yield from`, which suspends the scan until enough text has
arrived. So each character is examined once, and the way the text is chunked cannot change the
result.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

from dyn_cli.processing.parsers.stop_strings import find_partial_match

T = TypeVar("T")
Scan = Generator[None, None, T]
"""A generator that yields whenever it needs more text, and finally returns a `T`."""
TextSink = Callable[[str], object]
"""A function that receives streamed text, piece by piece. A piece may be empty."""

_WHITESPACE = re.compile(r"\s*")


class MalformedOutput(Exception):
    """The model's output does not continue in the way that its format requires."""


class TextReader:
    """Buffers incoming text, and runs one scan as far as that text allows."""

    def __init__(self, start_scan: "Callable[[TextReader], Scan[None]]") -> None:
        self._text = ""
        self._position = 0
        self._recording: list[str] | None = None
        self._has_ended = False
        self.cut_off = False
        """Whether the text ended at a token limit, rather than where the model chose to stop."""
        self._scan = start_scan(self)

    def feed(self, text: str) -> None:
        """Append text, and resume the scan."""
        self._text, self._position = self._text[self._position :] + text, 0
        next(self._scan, None)

    def end(self, *, cut_off: bool) -> None:
        """Declare that no more text will come, and run the scan to its end."""
        self._has_ended, self.cut_off = True, cut_off
        next(self._scan, None)

    @property
    def is_exhausted(self) -> bool:
        """Whether the text has ended and all of it has been read."""
        return self._has_ended and self._position == len(self._text)

    def start_recording(self) -> None:
        """Keep a copy of the text read from here on, in case it turns out not to be markup."""
        self._recording = []

    def stop_recording(self) -> str:
        """Return the text read since `start_recording`."""
        recording, self._recording = self._recording, None
        return "".join(recording or ())

    def peek(self) -> Scan[str]:
        """Return the next character without consuming it, or "" at the end of the text."""
        while self._position == len(self._text) and not self._has_ended:
            yield
        return self._text[self._position : self._position + 1]

    def read_character(self) -> Scan[str]:
        """Consume and return the next character, or "" at the end of the text."""
        character = yield from self.peek()
        return self._advance_to(self._position + len(character))

    def is_next(self, literal: str) -> Scan[bool]:
        """Return whether `literal` comes next. A prefix counts if the text is cut off there."""
        while True:
            ahead = self._text[self._position : self._position + len(literal)]
            if ahead == literal:
                return True
            if not literal.startswith(ahead):
                return False
            if self._has_ended:
                return bool(ahead) and self.cut_off
            yield

    def accept_exact(self, literal: str) -> Scan[bool]:
        """Consume `literal` if it comes next, and return whether it did."""
        found = yield from self.is_next(literal)
        if found:
            self._advance_to(min(self._position + len(literal), len(self._text)))
        return found

    def accept(self, literal: str) -> Scan[bool]:
        """Consume any whitespace, then do as `accept_exact` does."""
        yield from self.read_whitespace()
        return (yield from self.accept_exact(literal))

    def expect(self, *literals: str) -> Scan[None]:
        """Accept each literal in turn, or raise `MalformedOutput`."""
        for literal in literals:
            if not (yield from self.accept(literal)):
                raise MalformedOutput

    def read_whitespace(self) -> Scan[str]:
        return (yield from self.read_run(_WHITESPACE))

    def read_run(self, characters: re.Pattern[str]) -> Scan[str]:
        """Consume and return a run of characters, given as for `stream_run`."""
        pieces: list[str] = []
        yield from self.stream_run(characters, pieces.append)
        return "".join(pieces)

    def stream_run(self, characters: re.Pattern[str], sink: TextSink) -> Scan[None]:
        """Stream a run of characters to `sink`. The pattern must have the form `[...]*`."""
        while True:
            run = characters.match(self._text, self._position)
            assert run is not None
            sink(self._advance_to(run.end()))
            if self._position < len(self._text) or self._has_ended:
                return
            yield

    def stream_until(self, markers: tuple[str, ...], sink: TextSink) -> Scan[str | None]:
        """Stream the text before the first marker to `sink`, then consume and return the marker.

        Return None if the text ends without a marker. Text that may be the beginning of a marker
        is held back until more text decides it.
        """
        pattern = _compile_markers(markers) if markers else None
        while True:
            safe_end = len(self._text)
            if not self._has_ended:
                for marker in markers:
                    start = find_partial_match(self._text, marker)
                    if start < safe_end:
                        safe_end = max(start, self._position)
            found = pattern.search(self._text, self._position) if pattern else None
            if found and found.start() <= safe_end:
                sink(self._advance_to(found.start()))
                return self._advance_to(found.end())
            sink(self._advance_to(safe_end))
            if self._has_ended:
                return None
            yield

    def _advance_to(self, end: int) -> str:
        text, self._position = self._text[self._position : end], end
        if self._recording is not None:
            self._recording.append(text)
        return text


@cache
def _compile_markers(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))


class TrimmingSink:
    """A `TextSink` that strips `characters` (by default whitespace) from the ends of a stream.

    Trailing characters are held back until other text follows them, or until `flush`.
    """

    def __init__(
        self, sink: TextSink, characters: str | None = None, *, trim_start: bool = True
    ) -> None:
        self._sink = sink
        self._characters = characters
        self._trims_start = trim_start
        self._has_started = False
        self._held: list[str] = []

    def __call__(self, text: str) -> None:
        if self._trims_start and not self._has_started:
            text = text.lstrip(self._characters)
        body = text.rstrip(self._characters)
        if body:
            self.flush()
            self._sink(body)
            self._has_started = True
        if len(body) < len(text):
            self._held.append(text[len(body) :])

    def flush(self) -> None:
        """Pass on the held characters, because they belong to the text after all."""
        if self._held:
            self._sink("".join(self._held))
            self._held.clear()

    def drop_held(self) -> None:
        """Discard the held characters. If no text was passed on yet, trim the start as well."""
        self._held.clear()
        self._trims_start = True
