"""The console for interactive terminals."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

from rich.console import Console as RichConsole
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from dyn_cli.ipc.control import LogLevel, LogMessage, StartupPhase
from dyn_cli.launcher.console.plain import LAUNCHER_SOURCE, Console, format_progress


@dataclass(slots=True)
class _ProgressRow:
    """The start-up state of one process."""

    phase: StartupPhase
    started_at: float = field(default_factory=time.monotonic)
    done_at: float | None = None


class TerminalConsole(Console):
    """A console with a live row for each starting process, and the log scrolling above them."""

    def __init__(self, level: LogLevel = "info") -> None:
        super().__init__(level)
        self._rows: dict[str, _ProgressRow] = {}
        self._spinner = Spinner("dots", style="cyan")
        self._console = RichConsole(stderr=True, highlight=False)
        self._has_startup_ended = False
        self._live = Live(console=self._console, get_renderable=self._render, refresh_per_second=8)

    def _print(self, source: str, message: LogMessage) -> None:
        style = "bold cyan" if source == LAUNCHER_SOURCE else "dim"
        with suppress(OSError):
            for line in message.format().split("\n"):
                self._console.print(Text.assemble((f"[{source}] ", style), line), soft_wrap=True)

    def show_phase(self, source: str, phase: StartupPhase, *, done: bool = False) -> None:
        if self._has_startup_ended:
            super().show_phase(source, phase)
            return
        row = self._rows.setdefault(source, _ProgressRow(phase))
        row.phase, row.done_at = phase, time.monotonic() if done else None
        self._live.start()

    def end_startup(self) -> None:
        self._has_startup_ended = True
        with suppress(OSError):
            self._live.stop()

    def _render(self) -> Table:
        table = Table.grid(padding=(0, 2))
        for source, row in list(self._rows.items()):
            phase = row.phase
            busy = Text("·", "dim") if self._has_startup_ended else self._spinner
            table.add_row(
                Text("✓", "green") if row.done_at else busy,
                Text(source, "bold"),
                Text(phase.name),
                ProgressBar(phase.total_bytes, phase.done_bytes, 20) if phase.total_bytes else "",
                format_progress(phase),
                Text(f"{(row.done_at or time.monotonic()) - row.started_at:.0f} s", "dim"),
            )
        return table
