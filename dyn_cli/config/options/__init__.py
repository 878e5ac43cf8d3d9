"""dyn's own options, and the ways to look them up. Any other flag belongs to the engine.

The command line, the environment variables, the YAML file, `--help`, `--dry-run` and the reference
pages are all driven by the table in `table.py`.
"""

import difflib

from dyn_cli.config.options.spec import CommandName, Option
from dyn_cli.config.options.table import DEFAULT_MODEL, GENERAL_GROUP, HELP_GROUPS
from dyn_cli.core.errors import ConfigError

__all__ = [
    "DEFAULT_MODEL",
    "GENERAL_GROUP",
    "HELP_GROUPS",
    "OPTIONS",
    "CommandName",
    "Option",
    "find_option",
    "is_dyn_option",
    "list_options",
]

OPTIONS = {option.name: option for group in HELP_GROUPS.values() for option in group}
_BY_SPELLING = {name: o for o in OPTIONS.values() for name in (o.name, *o.aliases)}


def list_options(command: CommandName) -> list[Option]:
    """Return the options that `dyn COMMAND` accepts, in the order of the help."""
    return [option for option in OPTIONS.values() if command in option.commands]


def is_dyn_option(name: str) -> bool:
    """Return whether `name`, given without its leading dashes, is an option or an alias of dyn."""
    return name in _BY_SPELLING


def find_option(name: str, origin: str) -> Option | None:
    """Return the option that `name` spells or negates, or None if the flag is the engine's.

    An unknown name that begins with `dyn-` is a typo, and raises an error that cites `origin`.
    """
    if name in _BY_SPELLING:
        return _BY_SPELLING[name]
    positive = name.removeprefix("no-")
    negated = _BY_SPELLING.get(positive)
    if negated and negated.arity == "switch":
        return negated
    typed = positive.lower()
    if typed == "dyn" or typed.startswith("dyn-"):
        near = difflib.get_close_matches(typed, OPTIONS, 1) if typed != "dyn" else ["dyn-workers"]
        fix = f"Did you mean --{near[0]}?" if near else "`dyn serve --help-all` lists the options."
        raise ConfigError(f"{origin}: --{name} is not an option of dyn. {fix}")
    return None
