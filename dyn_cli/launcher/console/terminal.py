"""The start-up display on a terminal: a live row per process, with the logs scrolling above."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

from rich.console import Console as RichConsole
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from dyn_cli.ipc.control import StartupPhase
from dyn_cli.launcher.console.plain import Console, megabytes


@dataclass(slots=True)
class _Row:
    phase: StartupPhase
    began_at: float = field(default_factory=time.monotonic)
    done_at: float | None = None


class TerminalConsole(Console):
    def __init__(self) -> None:
        super().__init__()
        self._rows: dict[str, _Row] = {}
        self._spinner = Spinner("dots", style="cyan")
        self._console = RichConsole(stderr=True, highlight=False)
        self._live = Live(console=self._console, get_renderable=self._table, refresh_per_second=8)
        self._settled = False

    def _print(self, source: str, text: str) -> None:
        style = "bold cyan" if source == "dyn" else "dim"
        with suppress(OSError):
            line = Text.assemble((f"[{source}] ", style), text)
            self._console.print(line, soft_wrap=True)

    def phase(self, source: str, phase: StartupPhase, *, done: bool = False) -> None:
        if self._settled:
            super().phase(source, phase)
            return
        row = self._rows.setdefault(source, _Row(phase))
        row.phase, row.done_at = phase, time.monotonic() if done else None
        self._live.start()

    def settle(self) -> None:
        self._settled = True
        with suppress(OSError):
            self._live.stop()

    def _table(self) -> Table:
        table = Table.grid(padding=(0, 2))
        for source, row in list(self._rows.items()):
            phase = row.phase
            busy = Text("·", "dim") if self._settled else self._spinner
            table.add_row(
                Text("✓", "green") if row.done_at else busy,
                Text(source, "bold"),
                Text(phase.name),
                ProgressBar(phase.total_bytes, phase.done_bytes, 20) if phase.total_bytes else "",
                megabytes(phase),
                Text(f"{(row.done_at or time.monotonic()) - row.began_at:.0f} s", "dim"),
            )
        return table
