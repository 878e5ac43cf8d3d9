"""The interpreter that runs the engine, and what is installed in it."""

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

# Finds the modules without importing them. Old interpreters must get far enough to be refused.
_INVENTORY = """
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
    backend: Backend
    version: str | None
    """The engine's."""
    missing: Sequence[str]

    @property
    def warnings(self) -> list[str]:
        backend = self.backend
        warnings = [backend.caveat] if backend.caveat else []
        if self.version is not None and backend.tested:
            oldest, newest = map(_release, backend.tested)
            if not (oldest <= (found := _release(self.version)) and found[: len(newest)] <= newest):
                warnings.append(
                    f"The {backend.name} backend is made for version "
                    f"{' to '.join(dict.fromkeys(backend.tested))} of its engine, and this one is "
                    f"{self.version or 'unknown'}. `dyn verify` shows whether it works."
                )
        return warnings

    @property
    def is_known_to_fail(self) -> bool:
        oldest, found = self.backend.oldest_working, _release(self.version or "")
        # A build from a checkout without tags calls itself 0.0.0 or 0.1.dev1, whatever its age.
        is_untagged = not any(found) or (self.version or "").startswith("0.1.dev")
        return oldest is not None and not is_untagged and found < _release(oldest)


def _release(version: str) -> tuple[int, ...]:
    """`1.3.0rc2+cu13` is (1, 3, 0)."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


@dataclass(frozen=True, slots=True)
class Interpreter:
    path: str

    @classmethod
    def find(cls, given: str | None) -> "Interpreter":
        if given is None:
            return cls(sys.executable)
        path = expand_user_path(given)
        found = shutil.which(path / "bin" / "python") or shutil.which(str(path.absolute()))
        if not (found := found or shutil.which(given)):
            raise ConfigError(
                f"--dyn-python: {given} is neither an interpreter nor a virtual environment."
            )
        return cls(str(Path(found).absolute()))

    def installed(self, modules: Iterable[str]) -> dict[str, str]:
        """The versions of those that are there."""
        if self.path == sys.executable and not _imports_from_here():
            return {name: _version(name) for name in modules if util.find_spec(name)}
        try:
            result = subprocess.run(
                [self.path, "-c", _INVENTORY, *modules],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_S,
            )
            (major, minor), found = json.loads(result.stdout.splitlines()[-1])
        except (OSError, subprocess.TimeoutExpired, IndexError, TypeError, ValueError) as error:
            raise ConfigError(f"--dyn-python: {self.path} does not run as Python.") from error
        if (major, minor) < (3, 11):
            raise ConfigError(
                f"--dyn-python: {self.path} is Python {major}.{minor}, and dyn needs 3.11 or later."
            )
        return dict(found)

    def inspect(self, backend: Backend, *, processors: bool = False) -> Installation:
        needs = {**backend.requires, **_WORKER_REQUIRES}
        if processors and not (backend.preprocessor and backend.postprocessor):
            needs |= _DEFAULT_PROCESSORS_REQUIRE
        found = self.installed(needs)
        missing = [package for module, package in needs.items() if module not in found]
        return Installation(backend, found.get(next(iter(backend.requires), "")), missing)

    def require(self, backend: Backend, *, processors: bool = False) -> Installation:
        installation = self.inspect(backend, processors=processors)
        if problem := self.problem_with(installation):
            raise ConfigError(problem)
        return installation

    def problem_with(self, installation: Installation) -> str | None:
        if installation.is_known_to_fail:
            return self._describe_old_release(installation)
        if not (missing := installation.missing):
            return None
        return (
            f"The {installation.backend.name} backend needs {', '.join(missing)}, not installed "
            f"for {self.path}. Run `{self.install_command(missing)}`, or point --dyn-python at "
            "an environment that has the engine."
        )

    def _describe_old_release(self, installation: Installation) -> str:
        backend = installation.backend
        package = re.split(r"[<>=!~]", next(iter(backend.requires.values())))[0]
        oldest, newest = backend.tested or (backend.oldest_working,) * 2
        upgrade = self.install_command([f"{package}>={oldest}"])
        return (
            f"The {backend.name} backend does not work with {package} {installation.version}, "
            f"which is installed for {self.path}. It supports versions {oldest} to {newest}. Run "
            f"`{upgrade}`, or point --dyn-python at an environment that has one of them."
        )

    def install_command(self, packages: Sequence[str]) -> str:
        if self.installed(["pip"]):
            return shlex.join([self.path, "-m", "pip", "install", *packages])
        return shlex.join(["uv", "pip", "install", "--python", self.path, *packages])


def _imports_from_here() -> bool:
    """As under `python -m`. Children never import from the working directory."""
    return any(Path(entry).absolute() == Path.cwd() for entry in sys.path)


def _version(name: str) -> str:
    return next((found.version for found in metadata.distributions(name=name)), "")
