"""The files of one run: its private folder and its ready file."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import dyn_cli
from dyn_cli.core.errors import ConfigError

_LAUNCHER = re.compile(rb"\0serve\0|dyn\0(run|frontend|worker)\0")
_MAX_TEMP_PATH_BYTES = 48  # a socket's whole path may have only about 100


@dataclass(frozen=True, slots=True)
class RunDir:
    folder: Path
    ready_file: Path | None

    @property
    def import_path(self) -> Path:
        """Holds only a link to dyn, so that an engine never sees dyn's other packages."""
        return self.folder / "python"

    @property
    def desk(self) -> Path:
        """The socket at which the launcher takes orders."""
        return self.folder / "desk"

    @property
    def leftovers(self) -> list[Path]:
        return [self.folder, self.ready_file] if self.ready_file else [self.folder]

    def announce(self, url: str) -> None:
        if self.ready_file:
            draft = _draft_of(self.ready_file)
            draft.write_text(json.dumps({"url": url, "pid": os.getpid()}) + "\n")
            draft.replace(self.ready_file)

    def retract(self) -> None:
        if self.ready_file and _owner_of(self.ready_file) == os.getpid():
            self.ready_file.unlink(missing_ok=True)


@contextmanager
def open_run_dir(ready_file: str | None) -> Iterator[RunDir]:
    ready = Path(ready_file) if ready_file else None
    if ready:
        _claim(ready)
    fits = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH_BYTES
    with tempfile.TemporaryDirectory(prefix="dyn-", dir=None if fits else "/tmp") as folder:
        files = RunDir(Path(folder), ready)
        files.import_path.mkdir()
        (files.import_path / "dyn_cli").symlink_to(Path(dyn_cli.__file__).parent)
        try:
            yield files
        finally:
            files.retract()


def _claim(path: Path) -> None:
    """Shows now that the file can be written later, and removes a stale one."""
    try:
        if path.exists():
            _check_stale(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        _draft_of(path).touch()
        _draft_of(path).unlink()
        path.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"--dyn-ready-file: cannot write {path}: {error.strerror}.") from error


def _check_stale(path: Path) -> None:
    if path.is_file() and not path.stat().st_size:  # as mktemp leaves it
        return
    if (pid := _owner_of(path)) is None:
        raise ConfigError(
            f"--dyn-ready-file: {path} exists and is not a ready file, so dyn will not replace it. "
            "Pass another path."
        )
    with suppress(OSError):  # pids are reused, so a live one is not enough
        if pid != os.getpid() and _LAUNCHER.search(Path(f"/proc/{pid}/cmdline").read_bytes()):
            raise ConfigError(
                f"--dyn-ready-file: {path} belongs to a running dyn, pid {pid}. Stop that one, or "
                "pass another path."
            )


def _owner_of(path: Path) -> int | None:
    with suppress(OSError, ValueError):
        match json.loads(path.read_bytes()) if path.is_file() else None:
            case {"url": str(), "pid": int(pid)}:
                return pid
    return None


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}")
