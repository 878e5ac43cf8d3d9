"""A cursor over text that is still arriving.

A parser is written as a *scan*: a generator that reads through a `TextReader` as if the whole text
were already there. Each read is a `yield from`, which suspends the scan until enough text has
arrived. So parsing takes linear time, and the way the text is chunked cannot change the result.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeVar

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
        self._dropped: list[str] = []  # The consumed text before `_text`, for `rewind`.
        self._num_dropped = 0
        self._has_ended = False
        self.cut_off = False
        """Whether the text ended at a token limit, rather than where the model chose to stop.

        A scan sees this become true only after it has tried to read past the end of the text.
        """
        self._scan = start_scan(self)

    def feed(self, text: str) -> None:
        """Append text, and resume the scan."""
        if self._position:
            self._dropped.append(self._text[: self._position])
            self._num_dropped += self._position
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

    def mark(self) -> int:
        """Return the current position in the whole text, for `rewind` and `get_text_since`."""
        return self._num_dropped + self._position

    def rewind(self, mark: int) -> None:
        """Go back to an earlier position. A scan stays linear only if it rereads little."""
        restored = []
        while mark < self._num_dropped:
            restored.append(self._dropped.pop())
            self._num_dropped -= len(restored[-1])
        if restored:
            self._text = "".join(reversed(restored)) + self._text
        self._position = mark - self._num_dropped

    def get_text_since(self, mark: int) -> str:
        end = self.mark()
        self.rewind(mark)
        return self._advance_to(end - self._num_dropped)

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
        """Do as `stream_up_to` does, and then consume the marker."""
        marker = yield from self.stream_up_to(markers, sink)
        self._position += len(marker or "")
        return marker

    def stream_up_to(self, markers: tuple[str, ...], sink: TextSink) -> Scan[str | None]:
        """Stream the text before the first marker to `sink`, and return the marker.

        Of two markers at one position, the longer wins. Return None if the text ends without a
        marker. Text that may be the beginning of a marker is held back until more text decides it.
        """
        whole, partial, longest = _compile_markers(markers)
        while True:
            safe_end = len(self._text)
            if not self._has_ended:
                held = partial.search(self._text, max(self._position, safe_end - longest))
                safe_end = held.start() if held else safe_end
            found = whole.search(self._text, self._position)
            if found and found.start() < safe_end:
                sink(self._advance_to(found.start()))
                return found[0]
            sink(self._advance_to(safe_end))
            if self._has_ended:
                return None
            yield

    def is_at_end(self) -> Scan[bool]:
        """Return whether nothing but whitespace is left of the text."""
        start = self.mark()
        yield from self.read_whitespace()
        is_at_end = not (yield from self.peek())
        self.rewind(start)
        return is_at_end

    def _advance_to(self, end: int) -> str:
        text, self._position = self._text[self._position : end], end
        return text


@lru_cache(1024)  # The markers may contain an argument's key, so there is no end to them.
def _compile_markers(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Return a pattern for the markers, one for their beginnings, and the longest one's length."""

    def join(texts: Iterable[str]) -> str:
        return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"

    beginnings = {marker[:end] for marker in markers for end in range(1, len(marker))}
    longest = max(map(len, markers), default=0)
    return re.compile(join(markers)), re.compile(rf"(?:{join(beginnings)})\Z"), longest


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
