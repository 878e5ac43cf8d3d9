"""Finds stop strings in streamed text."""

from collections.abc import Sequence


class StopStringScanner:
    """Passes text through until a stop string matches, and never leaks the start of a match.

    The match that ends first wins, and among those the longest. The result therefore does not
    depend on how the text is chunked.
    """

    def __init__(self, stops: Sequence[str], *, keep_match: bool = False) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._held = ""
        self.stopped: str | None = None
        """The stop string that matched, once one has."""
        self.armed = True
        """While this is False (before `min_tokens`), a stop string that ends is ordinary text."""

    def push(self, text: str) -> str:
        """Add text, and return as much text as is now safe to send."""
        if not self._stops:
            return text
        searched, text = len(self._held), self._held + text
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if self.armed and (start := text.find(stop, max(0, searched - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start = min(matches)
            self.stopped, self._held = text[start:end], ""
            return text[: end if self._keep_match else start]
        safe_end = min(find_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe_end:]
        return text[:safe_end]

    def flush(self) -> str:
        """Return the text that was held back as a possible start of a stop string."""
        held, self._held = self._held, ""
        return held


def find_partial_match(text: str, marker: str) -> int:
    """Return the index from which `text` is an incomplete `marker`, or `len(text)` if none."""
    start = max(0, len(text) - len(marker) + 1)
    while (start := text.find(marker[0], start)) >= 0:
        if marker.startswith(text[start:]):
            return start
        start += 1
    return len(text)
