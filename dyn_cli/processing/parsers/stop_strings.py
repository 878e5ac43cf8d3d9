"""Finds stop strings in streamed text."""

from collections.abc import Sequence


class StopStringScanner:
    """The match that ends first wins, and the longest of those, so chunking changes nothing."""

    def __init__(self, stops: Sequence[str], *, keep_match: bool = False) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._held = ""
        self.stopped: str | None = None
        """The string that matched."""
        self.armed = True
        """A match that ends while this is off is ordinary text."""

    def push(self, text: str) -> str:
        """The text that is safe to send."""
        if not self._stops:
            return text
        seen, text = len(self._held), self._held + text
        spans = [
            (start + len(stop), start)
            for stop in self._stops
            if self.armed and (start := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        if spans:
            end, start = min(spans)
            self.stopped, self._held = text[start:end], ""
            return text[: end if self._keep_match else start]
        safe = min(partial_match_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def partial_match_start(text: str, marker: str) -> int:
    """Where `text` ends in the beginning of `marker`; its length if it does not."""
    start = max(0, len(text) - len(marker) + 1)
    while (start := text.find(marker[0], start)) >= 0:
        if marker.startswith(text[start:]):
            return start
        start += 1
    return len(text)
