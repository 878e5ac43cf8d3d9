"""Notifications to systemd, for a service with `Type=notify`. sd_notify(3) has the protocol."""

import asyncio
import os
import socket
from collections.abc import Callable, Mapping

_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
_SEND_TIMEOUT_S = 1
_PINGS_PER_PERIOD = 3


class SystemdNotifier:
    """Reports a launcher's state to systemd. Without `NOTIFY_SOCKET`, it does nothing."""

    def __init__(self, environ: Mapping[str, str], warn: Callable[[str], None]) -> None:
        self._address = environ.get("NOTIFY_SOCKET", "")
        self._watchdog_period_s = _read_watchdog_period(environ)
        self._warn = warn
        self._has_warned = False

    def report_ready(self, status: str) -> None:
        self._send("READY=1", _format_status(status))

    def report_stopping(self, timeout_s: float) -> None:
        """Announce a drain, and ask for `timeout_s` even if the unit's TimeoutStopSec is less."""
        extension = f"EXTEND_TIMEOUT_USEC={int(min(timeout_s * 1e6, 2**62))}"
        self._send("STOPPING=1", _format_status("Draining"), extension)

    def report_status(self, status: str) -> None:
        """Set the line that `systemctl status` shows."""
        self._send(_format_status(status))

    async def feed_watchdog(self) -> None:
        """Show that the event loop is alive until cancelled, if the unit has a WatchdogSec."""
        while self._address and self._watchdog_period_s:
            self._send("WATCHDOG=1")
            await asyncio.sleep(self._watchdog_period_s / _PINGS_PER_PERIOD)

    def _send(self, *assignments: str) -> None:
        if not self._address:
            return
        is_abstract = self._address.startswith("@")
        address = f"\0{self._address[1:]}" if is_abstract else self._address
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(_SEND_TIMEOUT_S)
                sender.sendto("\n".join(assignments).encode(errors="replace"), address)
        except OSError as error:
            if not self._has_warned:
                self._warn(
                    f"Cannot notify systemd at NOTIFY_SOCKET ({self._address}): "
                    f"{error.strerror or error}. Unset it if this is not a Type=notify service."
                )
            self._has_warned = True


def remove_systemd_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for child processes, which must not speak for the service."""
    return {name: value for name, value in environ.items() if name not in _VARIABLES}


def _read_watchdog_period(environ: Mapping[str, str]) -> float:
    """Return the unit's WatchdogSec, or 0 if it has none or watches another process."""
    microseconds, own_pid = environ.get("WATCHDOG_USEC", ""), str(os.getpid())
    if not microseconds.isdecimal() or environ.get("WATCHDOG_PID", own_pid) != own_pid:
        return 0
    return int(microseconds) / 1e6


def _format_status(status: str) -> str:
    return f"STATUS={' '.join(status.split())}"  # a line break would begin another assignment
