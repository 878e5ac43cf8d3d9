"""The registry in which commands find a user's running servers by name.

A record is a symbolic link to the launcher's admin socket. It holds no pid, so a stale record
cannot make `dyn stop` signal an unrelated process: connecting to it simply fails.
"""

import errno
import os
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.paths import expand_user_path
from dyn_cli.kvcache.disk.filesystem import lock_directory, make_private

_RECORD_SUFFIX = ".tree"  # never change this: releases of dyn must find each other's servers
_LOCK_TIMEOUT_S = 10


@dataclass(frozen=True, slots=True)
class ServerRegistry:
    """A private directory with a record for each running server, and the detached servers' logs."""

    directory: Path

    @classmethod
    def open(cls, environ: Mapping[str, str]) -> Self:
        """Open `DYN_STATE_DIR`, or else the first default location that is writable.

        The default is per host, because several hosts may share a home directory.
        """
        state_home = expand_user_path(environ.get("XDG_STATE_HOME") or "~/.local/state")
        candidates = [
            state_home / "dyn" / socket.gethostname(),
            Path(tempfile.gettempdir(), f"dyn.{os.getuid()}"),
        ]
        if environ.get("DYN_STATE_DIR"):
            candidates = [expand_user_path(environ["DYN_STATE_DIR"])]
        for directory in candidates:
            with suppress(OSError):
                make_private(directory)
                if os.access(directory, os.W_OK):
                    return cls(directory.absolute())
        raise ConfigError(
            f"Cannot record running servers in {candidates[-1]}. Set DYN_STATE_DIR to a directory "
            "that you own and can write to."
        )

    def list_running(self) -> dict[str, Path]:
        """Return the admin socket of each running server, by name."""
        found = {}
        for record in sorted(self.directory.glob(f"*{_RECORD_SUFFIX}")):
            with suppress(OSError):
                admin_socket = record.readlink()
                if _is_listening(admin_socket):
                    found[record.name.removesuffix(_RECORD_SUFFIX)] = admin_socket
        return found

    def get_log_path(self, name: str) -> Path:
        return self.directory / f"{name}.log"

    @contextmanager
    def register(
        self, requested_name: str | None, default_name: str, admin_socket: Path
    ) -> Iterator[str]:
        """Register a server during the block, and yield its name. Stale records are removed.

        `admin_socket` must already be listening, or other launchers would take it for stale.
        """
        names = [default_name, f"{default_name}-{os.getpid()}"]
        if requested_name:
            names = [requested_name]
        with lock_directory(self.directory, _LOCK_TIMEOUT_S):
            running = self.list_running()
            for record in self.directory.glob(f"*{_RECORD_SUFFIX}"):
                if record.is_symlink() and record.name.removesuffix(_RECORD_SUFFIX) not in running:
                    record.unlink(missing_ok=True)
            name = next((name for name in names if name not in running), None)
            if name is None:
                raise ConfigError(
                    f"--dyn-name: a server named {names[0]} is already running. Stop it with "
                    f"`dyn stop --dyn-name {names[0]}`, or pass another name."
                )
            record = self.directory / f"{name}{_RECORD_SUFFIX}"
            record.symlink_to(admin_socket)
        try:
            yield name
        finally:
            record.unlink(missing_ok=True)

    def restore_record(self, name: str, admin_socket: Path) -> None:
        """Record a running server again, if its record was deleted or was taken for stale."""
        with suppress(OSError):  # most often, the record exists
            make_private(self.directory)
            (self.directory / f"{name}{_RECORD_SUFFIX}").symlink_to(admin_socket)


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)  # a suspended launcher's accept queue may be full
        return probe.connect_ex(str(path)) in (0, errno.EAGAIN)
