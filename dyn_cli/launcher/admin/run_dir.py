"""The files of one launch: its private temporary directory, and the `--dyn-ready-file`."""

import json
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import dyn_cli
from dyn_cli.core.errors import ConfigError, LaunchError
from dyn_cli.kvcache.disk.filesystem import make_private

_MAX_TEMP_PATH_BYTES = 48  # the whole path of a Unix socket may have only about 100 bytes
_RESTORE_LOCK = threading.Lock()


@dataclass(frozen=True, slots=True)
class RunDir:
    """The directory that holds a launch's sockets and scratch files, and its ready file."""

    path: Path
    ready_file: Path | None
    _scratch_dirs: dict[str, Mapping[str, bytes]] = field(default_factory=dict)
    """The name of each subdirectory that is in use, and the files that the launcher put there."""

    @property
    def import_path(self) -> Path:
        """The directory that children get on their PYTHONPATH.

        It holds only a link to `dyn_cli`, so an engine never sees dyn's other installed packages.
        """
        return self.path / "python"

    @property
    def admin_socket(self) -> Path:
        return self.path / "admin"

    @property
    def store_socket(self) -> Path:
        return self.path / "responses"

    @property
    def cleanup_paths(self) -> list[Path]:
        """The paths that the reapers delete if the launcher is killed."""
        return [self.path, self.ready_file] if self.ready_file else [self.path]

    def create_scratch_dir(self, name: str, files: Mapping[str, bytes] | None = None) -> Path:
        """Return a subdirectory that `restore` looks after. Without `files`, it is emptied."""
        if not files:
            self.remove_scratch_dir(name)
        self._scratch_dirs[name] = files or {}
        self.restore()
        return self.path / name

    def remove_scratch_dir(self, name: str) -> None:
        self._scratch_dirs.pop(name, None)
        shutil.rmtree(self.path / name, ignore_errors=True)

    def restore(self) -> None:
        """Create whatever is missing, since cleaners delete old files in the temporary directory.

        Each process that listens on a socket here creates that again by itself.
        """
        try:
            with _RESTORE_LOCK:
                make_private(self.path)
                self.import_path.mkdir(exist_ok=True)
                with suppress(FileExistsError):
                    (self.import_path / "dyn_cli").symlink_to(dyn_cli.__path__[0])
                for name, files in list(self._scratch_dirs.items()):
                    _write_missing_files(self.path / name, files)
        except OSError as error:
            raise LaunchError(
                f"Cannot write to {self.path}: {error.strerror}. Make room there, or start dyn "
                "with another directory in TMPDIR."
            ) from error

    def touch(self) -> None:
        """Make every file look recent to cleaners."""
        for directory, _, names in os.walk(self.path):
            for name in (".", *names):
                with suppress(OSError):
                    os.utime(Path(directory, name), follow_symlinks=False)
        with suppress(OSError):
            os.utime(self.import_path / "dyn_cli", follow_symlinks=False)

    def write_ready_file(self, url: str) -> None:
        """Create the ready file atomically, if the user asked for one."""
        if self.ready_file:
            temporary = _get_temporary_path(self.ready_file)
            try:
                temporary.write_text(json.dumps({"url": url, "pid": os.getpid()}) + "\n")
                temporary.replace(self.ready_file)
            except OSError as error:
                problem = f"cannot write {self.ready_file}: {error.strerror}"
                raise LaunchError(f"--dyn-ready-file: {problem}.") from error

    def remove_ready_file(self) -> None:
        """Remove the ready file, unless another launcher has written it since."""
        if self.ready_file and _read_owner_pid(self.ready_file) == os.getpid():
            self.ready_file.unlink(missing_ok=True)


@contextmanager
def open_run_dir(ready_file: str | None) -> Iterator[RunDir]:
    """Yield a new run directory, and remove it and the ready file after the block."""
    ready_path = Path(ready_file) if ready_file else None
    if ready_path:
        _prepare_ready_file(ready_path)
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH_BYTES
    with tempfile.TemporaryDirectory(prefix="dyn-", dir=None if is_short else "/tmp") as path:
        run_dir = RunDir(Path(path), ready_path)
        run_dir.restore()
        try:
            yield run_dir
        finally:
            run_dir.remove_ready_file()


def _write_missing_files(directory: Path, files: Mapping[str, bytes]) -> None:
    directory.mkdir(exist_ok=True)
    for name, data in files.items():
        if not (directory / name).exists():
            temporary = _get_temporary_path(directory / name)
            temporary.write_bytes(data)
            temporary.replace(directory / name)


def _prepare_ready_file(path: Path) -> None:
    """Check now that the ready file can be written later, and remove a stale one."""
    try:
        if path.exists():
            _check_replaceable(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        _get_temporary_path(path).touch()
        _get_temporary_path(path).unlink()
        path.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"--dyn-ready-file: cannot write {path}: {error.strerror}.") from error


def _check_replaceable(path: Path) -> None:
    if path.is_file() and not path.stat().st_size:  # mktemp leaves an empty file
        return
    pid = _read_owner_pid(path)
    if pid is None:
        raise ConfigError(
            f"--dyn-ready-file: {path} exists and is not a ready file, so dyn will not replace it. "
            "Pass another path."
        )
    if pid != os.getpid() and _is_launcher(pid):
        raise ConfigError(
            f"--dyn-ready-file: {path} belongs to a running dyn, pid {pid}. Stop that server, or "
            "pass another path."
        )


def _is_launcher(pid: int) -> bool:
    """Return whether `pid` is a launcher. Pids are reused, so being alive is not enough."""
    import psutil  # few launches get this far, so the others need not import it

    try:
        words = psutil.Process(pid).cmdline()
    except (psutil.Error, ValueError, OverflowError):
        return False
    return any(
        command == "serve" or (program.endswith("dyn") and command in ("run", "frontend", "worker"))
        for program, command in pairwise(words)
    )


def _read_owner_pid(path: Path) -> int | None:
    """Return the pid in a ready file, or None if `path` is not a ready file."""
    with suppress(OSError, ValueError):
        match json.loads(path.read_bytes()) if path.is_file() else None:
            case {"url": str(), "pid": int(pid)}:
                return pid
    return None


def _get_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}")
