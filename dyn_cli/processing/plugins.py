"""Loads a user's own processor from `MODULE:FACTORY`."""

import importlib
import sys
from pathlib import Path
from typing import Any

from dyn_cli.core.card import ModelCard
from dyn_cli.core.errors import ConfigError


def load_plugin(flag: str, spec: str, card: ModelCard, *methods: str) -> Any:
    """MODULE is a module's name, also in the working directory, or the path of a Python file."""
    module_name, _, factory_name = spec.rpartition(":")
    folder = Path.cwd()
    if module_name.endswith(".py"):
        file = Path(module_name).expanduser().absolute()
        folder, module_name = file.parent, file.stem
    sys.path.append(str(folder))  # last, so that nothing there shadows the engine
    try:
        module = importlib.import_module(module_name)
        factory = getattr(module, factory_name, None)
        if not callable(factory):
            raise ConfigError(f"{flag}: {module.__file__} has no function or class {factory_name}.")
        processor = factory(card)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{flag} {spec}: {error}. Check the name, or install it for {sys.executable}."
        ) from error
    if missing := [name for name in methods if not callable(getattr(processor, name, None))]:
        raise ConfigError(
            f"{flag} {spec} returned {type(processor).__name__}, which lacks "
            f"{' and '.join(missing)}(). See the protocols in dyn_cli.api."
        )
    return processor
