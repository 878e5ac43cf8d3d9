"""The one printer. Messages and children's output go to standard error, behind a name."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import TextIO

from dyn_cli.ipc.control import StartupPhase

_LEVEL = re.compile(r"^(Warning|Error):|\b(WARNING|ERROR)\b")


class Console:
    """Plain prefixed lines, for logs and CI."""

    def __init__(self) -> None:
        self._shown: dict[str, tuple[str, int]] = {}
        self._copy: Callable[[str, str], None] | None = None

    def line(self, source: str, text: str) -> None:
        self._print(source, text)
        if self._copy:
            self._copy(source, text)

    @contextmanager
    def copied_to(self, copy: Callable[[str, str], None]) -> Iterator[None]:
        self._copy = copy
        try:
            yield
        finally:
            self._copy = None

    def say(self, text: str) -> None:
        self.line("dyn", text)

    def phase(self, source: str, phase: StartupPhase, *, done: bool = False) -> None:
        tenths = 10 * phase.done_bytes // phase.total_bytes if phase.total_bytes else 0
        if self._shown.get(source) != (phase.name, tenths):
            self._shown[source] = phase.name, tenths
            self.line(source, f"{phase.name} {megabytes(phase)}".rstrip())

    def settle(self) -> None:
        """Start-up is over, one way or another, and nothing animates from here on."""

    def _print(self, source: str, text: str) -> None:
        write_line(sys.stderr, f"[{source}] {text}")


class JsonConsole(Console):
    def _print(self, source: str, text: str) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        found = _LEVEL.search(text)
        level = found[0].lower().rstrip(":") if found else "info"
        entry = {"time": now, "level": level, "source": source, "message": text}
        write_line(sys.stderr, json.dumps(entry))


def open_console(environ: Mapping[str, str], log_format: str = "text") -> Console:
    if log_format == "json":
        return JsonConsole()
    if sys.stderr.isatty() and environ.get("TERM") != "dumb" and not environ.get("CI"):
        from dyn_cli.launcher.console.terminal import TerminalConsole  # rich is slow to import

        return TerminalConsole()
    return Console()


def write_line(stream: TextIO, text: str) -> None:
    """A reader that has gone away is no reason to stop serving."""
    with suppress(OSError):
        print(text, file=stream, flush=True)


def megabytes(phase: StartupPhase) -> str:
    if not phase.total_bytes:
        return ""
    return f"{phase.done_bytes / 1e6:,.0f}/{phase.total_bytes / 1e6:,.0f} MB"
