"""Imports a user's Python code: a pre- or postprocessor, or a file of parsers for an engine."""

import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.paths import expand_user_path


def load_plugin(flag: str, spec: str, card: ModelCard, *required_methods: str) -> Any:
    """Build the processor that `flag` names as `MODULE:FACTORY`, or raise `ConfigError`.

    MODULE is the path of a Python file, or the name of a module that is installed or is in the
    working directory. FACTORY is called with the model card.
    """
    module_name, _, factory_name = spec.rpartition(":")
    try:
        module = _import_module(module_name)
        factory = getattr(module, factory_name, None)
        if not callable(factory):
            raise ConfigError(f"{flag}: {module.__file__} has no function or class {factory_name}.")
        processor = factory(card)
    except ConfigError:
        raise
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{flag} {spec}: {error}. Check the name, or install it for {sys.executable}."
        ) from error
    except Exception as error:  # The user's code can fail in any way.
        traceback.print_exc()
        raise ConfigError(f"{flag} {spec} failed: {type(error).__name__}: {error}") from error
    missing = [name for name in required_methods if not callable(getattr(processor, name, None))]
    if missing:
        raise ConfigError(
            f"{flag} {spec} returned {type(processor).__name__}, which lacks "
            f"{' and '.join(missing)}(). See the protocols in dyn_cli.api."
        )
    return processor


def import_parser_plugin(flag: str, name: str) -> None:
    """Import a file or module that registers parsers with an engine."""
    try:
        _import_module(name, "_dyn" + flag.replace("-", "_"))
    except Exception as error:  # The user's code can fail in any way.
        traceback.print_exc()
        raise ConfigError(
            f"{flag}: importing {name} with {sys.executable} failed: {type(error).__name__}: "
            f"{error}"
        ) from error


def _import_module(name: str, module_name: str = "_dyn_plugin") -> ModuleType:
    """Import a module by name, or a Python file under `module_name`.

    The code's directory goes last on `sys.path`, so that nothing in it can shadow the engine.
    """
    if not name.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(name)
    file = expand_user_path(name).absolute()
    if not file.is_file():
        raise ConfigError(f"The processor's file {file} does not exist.")
    sys.path.append(str(file.parent))
    spec = importlib.util.spec_from_file_location(module_name, file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
