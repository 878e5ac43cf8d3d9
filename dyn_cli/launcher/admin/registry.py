"""Where a user's running trees are found by name.

A record is a link to the launcher's socket. It holds no pid, so a stale one can harm nothing:
nobody answers there.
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
from dyn_cli.kvcache.disk.access import lock_directory, make_private

_SUFFIX = ".tree"
_LOCK_S = 10


@dataclass(frozen=True, slots=True)
class ServerRegistry:
    directory: Path

    @property
    def folder(self) -> Path:  # TRANSITIONAL
        return self.directory

    @classmethod
    def open(cls, environ: Mapping[str, str]) -> Self:
        """For each host, since a home may be shared. It may also be read-only."""
        home = expand_user_path(environ.get("XDG_STATE_HOME") or "~/.local/state")
        places = [
            home / "dyn" / socket.gethostname(),
            Path(tempfile.gettempdir(), f"dyn.{os.getuid()}"),
        ]
        for folder in (
            [expand_user_path(given)] if (given := environ.get("DYN_STATE_DIR")) else places
        ):
            with suppress(OSError):
                make_private(folder)
                if os.access(folder, os.W_OK):
                    return cls(folder.absolute())
        raise ConfigError(
            f"Cannot keep records in {folder}. Set DYN_STATE_DIR to a folder of yours."
        )

    def list_running(self) -> dict[str, Path]:
        """The socket of each."""
        found = {}
        for record in sorted(self.directory.glob(f"*{_SUFFIX}")):
            with suppress(OSError):
                if _answers(address := record.readlink()):
                    found[record.name.removesuffix(_SUFFIX)] = address
        return found

    def get_log_path(self, name: str) -> Path:
        return self.directory / f"{name}.log"

    running, log = list_running, get_log_path  # TRANSITIONAL

    @contextmanager
    def claim(self, asked: str | None, usual: str, address: Path) -> Iterator[str]:
        """Yields the name. `address` must be listening already."""
        names = [asked] if asked else [usual, f"{usual}-{os.getpid()}"]
        with lock_directory(self.directory, _LOCK_S):
            running = self.list_running()
            for record in self.directory.glob(f"*{_SUFFIX}"):
                if record.is_symlink() and record.name.removesuffix(_SUFFIX) not in running:
                    record.unlink(missing_ok=True)
            if (name := next((name for name in names if name not in running), None)) is None:
                raise ConfigError(
                    f"--dyn-name: a tree named {asked} is running. Stop it with `dyn stop "
                    f"--dyn-name {asked}`, or pass another name."
                )
            (record := self.directory / f"{name}{_SUFFIX}").symlink_to(address)
        try:
            yield name
        finally:
            record.unlink(missing_ok=True)


def _answers(address: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)  # a stopped launcher's queue may be full
        return probe.connect_ex(str(address)) in (0, errno.EAGAIN)
