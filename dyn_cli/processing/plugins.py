"""Loads a user's own processor from `MODULE:FACTORY`."""

import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.paths import expand_user_path


def load_plugin(flag: str, spec: str, card: ModelCard, *methods: str) -> Any:
    """MODULE is a module's name, also in the working directory, or the path of a Python file."""
    module_name, _, factory_name = spec.rpartition(":")
    try:
        module = _import(module_name)
        if not callable(factory := getattr(module, factory_name, None)):
            raise ConfigError(f"{flag}: {module.__file__} has no function or class {factory_name}.")
        processor = factory(card)
    except ConfigError:
        raise
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{flag} {spec}: {error}. Check the name, or install it for {sys.executable}."
        ) from error
    except Exception as error:  # the user's code can fail in any way
        traceback.print_exc()
        raise ConfigError(f"{flag} {spec} failed: {type(error).__name__}: {error}") from error
    if missing := [name for name in methods if not callable(getattr(processor, name, None))]:
        raise ConfigError(
            f"{flag} {spec} returned {type(processor).__name__}, which lacks "
            f"{' and '.join(missing)}(). See the protocols in dyn_cli.api."
        )
    return processor


def import_parser_plugin(flag: str, name: str) -> None:
    """Import a file or module that registers parsers with an engine."""
    try:
        _import(name, "_dyn" + flag.replace("-", "_"))
    except Exception as error:  # the user's code can fail in any way
        traceback.print_exc()
        raise ConfigError(
            f"{flag}: importing {name} with {sys.executable} failed: {type(error).__name__}: "
            f"{error}"
        ) from error


def _import(name: str, module_name: str = "_dyn_plugin") -> ModuleType:
    """Its folder goes last on the path, so that nothing there shadows the engine."""
    if not name.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(name)
    if not (file := expand_user_path(name).absolute()).is_file():
        raise ConfigError(f"The processor's file {file} does not exist.")
    sys.path.append(str(file.parent))
    spec = importlib.util.spec_from_file_location(module_name, file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
