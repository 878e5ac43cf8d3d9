"""The console, through which all of a server's messages and child output go to stderr."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import TextIO, get_args

from dyn_cli.ipc.admin import LogLine
from dyn_cli.ipc.control import LogLevel, LogMessage, StartupPhase

LAUNCHER_SOURCE = "dyn"


class Console:
    """A console for log files and CI, which prints each line behind the name of its source."""

    def __init__(self, level: LogLevel = "info") -> None:
        self._shown_levels = get_args(LogLevel)[get_args(LogLevel).index(level) :]
        self._last_phases: dict[str, tuple[str, int]] = {}
        self._on_line: Callable[[LogLine], None] | None = None

    def info(self, text: str) -> None:
        self.log(LogMessage(text, "info"))

    def warning(self, text: str) -> None:
        self.log(LogMessage(text, "warning"))

    def error(self, text: str) -> None:
        self.log(LogMessage(text, "error"))

    def log(self, message: LogMessage, source: str = LAUNCHER_SOURCE) -> None:
        """Print a message of the launcher, or of the child process named `source`."""
        # Only the request log has fields, and an option of its own.
        is_exempt = "info" in self._shown_levels or message.fields
        if is_exempt or message.resolve_level() in self._shown_levels:
            self._print(source, message)
        if self._on_line:
            self._on_line(LogLine(source, message.text, message.level))

    def log_line(self, line: LogLine) -> None:
        """Print a line that another console has forwarded."""
        self.log(LogMessage(line.text, line.level), line.source)

    @contextmanager
    def forward_to(self, on_line: Callable[[LogLine], None]) -> Iterator[None]:
        """Also pass every line to `on_line` during the block."""
        self._on_line = on_line
        try:
            yield
        finally:
            self._on_line = None

    def show_phase(self, source: str, phase: StartupPhase, *, done: bool = False) -> None:
        """Show the start-up step of `source`. A download prints one line for every 10%."""
        tenths = 10 * phase.done_bytes // phase.total_bytes if phase.total_bytes else 0
        if self._last_phases.get(source) != (phase.name, tenths):
            self._last_phases[source] = phase.name, tenths
            self.log(LogMessage(f"{phase.name} {format_progress(phase)}".rstrip(), "info"), source)

    def end_startup(self) -> None:
        """Stop any live display, because start-up has succeeded or failed."""

    def describe_dropped(self, num_lines: int) -> str:
        """Return the line that stands in the log for those that its reader had no room for."""
        text = f"{num_lines} lines of this log were dropped, because nothing was reading it."
        return self._format(LAUNCHER_SOURCE, LogMessage(text, "warning")) + "\n"

    def _print(self, source: str, message: LogMessage) -> None:
        write_line(sys.stderr, self._format(source, message))

    def _format(self, source: str, message: LogMessage) -> str:
        return "\n".join(f"[{source}] {line}" for line in message.format().split("\n"))


class JsonConsole(Console):
    """The console for `--dyn-log-format json`, which prints one JSON object for each message."""

    def _format(self, source: str, message: LogMessage) -> str:
        entry = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "level": message.resolve_level(),
            "source": source,
            "message": message.text,
        }
        return json.dumps(entry | message.fields)


class SilentConsole(Console):
    """A console that prints nothing."""

    def _print(self, source: str, message: LogMessage) -> None:
        pass


def open_console(
    environ: Mapping[str, str], log_format: str = "text", level: LogLevel = "info"
) -> Console:
    """Return the console that suits the log format and whatever stderr is connected to."""
    if log_format == "json":
        return JsonConsole(level)
    if sys.stderr.isatty() and environ.get("TERM") != "dumb" and not environ.get("CI"):
        from dyn_cli.launcher.console.terminal import TerminalConsole  # rich is slow to import

        return TerminalConsole(level)
    return Console(level)


def write_line(stream: TextIO, text: str) -> None:
    """Print and flush a line. A closed pipe is ignored, since it is no reason to stop serving."""
    with suppress(OSError):
        print(text, file=stream, flush=True)


def format_progress(phase: StartupPhase) -> str:
    """Return a download's progress, such as `120/270 MB`, or an empty string for other phases."""
    if not phase.total_bytes:
        return ""
    return f"{phase.done_bytes / 1e6:,.0f}/{phase.total_bytes / 1e6:,.0f} MB"
