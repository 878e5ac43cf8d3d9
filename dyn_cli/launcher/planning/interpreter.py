"""The Python interpreter that runs an engine, and the packages that are installed for it."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path

from dyn_cli.core.backend import Backend
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.paths import expand_user_path

_WORKER_REQUIRES = {"msgspec": "msgspec", "tokenizers": "tokenizers"}
_DEFAULT_PROCESSORS_REQUIRE = {"transformers": "transformers", "jinja2": "jinja2"}
_TIMEOUT_S = 60

# This script finds modules without importing them. It must also run on an interpreter that is too
# old, so that dyn can name the version in its error.
_INVENTORY_SCRIPT = """
import json, sys
found = {}
if sys.version_info >= (3, 11):
    from importlib import metadata, util
    if not sys.flags.safe_path:
        del sys.path[0]
    for name in filter(util.find_spec, sys.argv[1:]):
        found[name] = next((d.version for d in metadata.distributions(name=name)), "")
print(json.dumps([sys.version_info[:2], found]))
"""


@dataclass(frozen=True, slots=True)
class Installation:
    """The state of one backend's engine in one interpreter."""

    backend: Backend
    version: str | None
    """The engine's version, which is empty if it is unknown and None if there is no engine."""
    missing: Sequence[str]
    """The packages that must still be installed."""

    @property
    def warnings(self) -> list[str]:
        """The backend's caveat, and a warning if the engine's version has not been tested."""
        backend = self.backend
        warnings = [backend.caveat] if backend.caveat else []
        if self.version is not None and backend.tested:
            oldest, newest = map(_parse_release, backend.tested)
            found = _parse_release(self.version)
            if found < oldest or found[: len(newest)] > newest:  # "1.2" covers every 1.2.x
                warnings.append(
                    f"The {backend.name} backend is made for version "
                    f"{' to '.join(dict.fromkeys(backend.tested))} of its engine, but the "
                    f"installed version is {self.version or 'unknown'}. Run `dyn verify` to see "
                    "whether it works."
                )
        return warnings

    @property
    def is_known_to_fail(self) -> bool:
        """Whether the engine is older than the oldest release that works with dyn."""
        oldest = self.backend.oldest_working
        if oldest is None or not self.version:
            return False
        found = _parse_release(self.version)
        # A build from a checkout without tags calls itself 0.0.0 or 0.1.dev1, whatever its age.
        is_untagged = not any(found) or self.version.startswith("0.1.dev")
        return not is_untagged and found < _parse_release(oldest)


def _parse_release(version: str) -> tuple[int, ...]:
    """Return (1, 3, 0) for `1.3.0rc2+cu13`, and an empty tuple for an invalid version."""
    from packaging.version import InvalidVersion, Version  # slow to import, and not always needed

    try:
        return Version(version).release
    except InvalidVersion:
        return ()


@dataclass(frozen=True, slots=True)
class Interpreter:
    """dyn's own interpreter, or the one that `--dyn-python` names."""

    path: str

    @classmethod
    def find(cls, given: str | None) -> "Interpreter":
        """Resolve `--dyn-python`, which is a virtual environment, a path or a command on PATH."""
        if given is None:
            return cls(sys.executable)
        path = expand_user_path(given)
        found = shutil.which(path / "bin" / "python") or shutil.which(str(path.absolute()))
        found = found or shutil.which(given)
        if not found:
            raise ConfigError(
                f"--dyn-python: {given} is neither an interpreter nor a virtual environment."
            )
        return cls(str(Path(found).absolute()))

    def find_versions(self, modules: Iterable[str]) -> dict[str, str]:
        """Return the version of each of `modules` that is installed, without importing any."""
        if self.path == sys.executable and not _has_cwd_on_path():
            return {name: _read_version(name) for name in modules if util.find_spec(name)}
        try:
            result = subprocess.run(
                [self.path, "-c", _INVENTORY_SCRIPT, *modules],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_S,
            )
            (major, minor), found = json.loads(result.stdout.splitlines()[-1])
        except (OSError, subprocess.TimeoutExpired, IndexError, TypeError, ValueError) as error:
            raise ConfigError(f"--dyn-python: {self.path} does not run as Python.") from error
        if (major, minor) < (3, 11):
            raise ConfigError(
                f"--dyn-python: {self.path} is Python {major}.{minor}, but dyn needs 3.11 or later."
            )
        return dict(found)

    def inspect(self, backend: Backend, *, processors: bool = False) -> Installation:
        """Look for the packages that a worker needs, and the engine's processors if asked to."""
        needs = {**backend.requires, **_WORKER_REQUIRES}
        if processors and not (backend.preprocessor and backend.postprocessor):
            needs |= _DEFAULT_PROCESSORS_REQUIRE
        found = self.find_versions(needs)
        missing = [package for module, package in needs.items() if module not in found]
        return Installation(backend, found.get(next(iter(backend.requires), "")), missing)

    def require(self, backend: Backend, *, processors: bool = False) -> Installation:
        """Like `inspect`, but raise `ConfigError` if the engine is missing or too old."""
        installation = self.inspect(backend, processors=processors)
        problem = self.describe_problem(installation)
        if problem:
            raise ConfigError(problem)
        return installation

    def describe_problem(self, installation: Installation) -> str | None:
        """Return why the installation cannot be used and how to fix it, or None if it can."""
        if installation.is_known_to_fail:
            return self._describe_old_release(installation)
        missing = installation.missing
        if not missing:
            return None
        return (
            f"The {installation.backend.name} backend needs {', '.join(missing)}, not installed "
            f"for {self.path}. Run `{self.format_install_command(missing)}`, or point --dyn-python "
            "at an environment that has the engine."
        )

    def _describe_old_release(self, installation: Installation) -> str:
        backend = installation.backend
        package = re.split(r"[<>=!~]", next(iter(backend.requires.values())))[0]
        oldest, newest = backend.tested or (backend.oldest_working,) * 2
        upgrade = self.format_install_command([f"{package}>={oldest}"])
        return (
            f"The {backend.name} backend does not work with {package} {installation.version}, "
            f"which is installed for {self.path}. It supports versions {oldest} to {newest}. Run "
            f"`{upgrade}`, or point --dyn-python at an environment that has one of them."
        )

    def format_install_command(self, packages: Sequence[str]) -> str:
        """Return a pip command for this interpreter, or a uv command if it has no pip."""
        if self.find_versions(["pip"]):
            return shlex.join([self.path, "-m", "pip", "install", *packages])
        return shlex.join(["uv", "pip", "install", "--python", self.path, *packages])


def _has_cwd_on_path() -> bool:
    """Return whether this process imports from the working directory, as under `python -m`.

    Children never do, so this process would then find modules that they cannot.
    """
    return any(Path(entry).absolute() == Path.cwd() for entry in sys.path)


def _read_version(name: str) -> str:
    return next((found.version for found in metadata.distributions(name=name)), "")
