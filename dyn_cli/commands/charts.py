"""What every `--chart` needs. matplotlib is optional."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from dyn_cli.core.errors import ConfigError

_FORMATS = (".svg", ".png", ".pdf")


def check_chart(path: Path) -> None:
    """Before the run, which takes a while."""
    if path.suffix.lower() not in _FORMATS:
        raise ConfigError(f"--chart: the name must end in one of {', '.join(_FORMATS)}.")
    if not path.parent.is_dir():
        raise ConfigError(f"--chart: there is no folder {path.parent}.")
    if not importlib.util.find_spec("matplotlib"):
        raise ConfigError(
            f"--chart needs matplotlib: `{sys.executable} -m pip install matplotlib`."
        )


def save_chart(figure: Any, path: Path) -> None:
    try:
        figure.savefig(path)
    except OSError as error:
        raise ConfigError(f"--chart: cannot write {path}: {error.strerror}.") from error
