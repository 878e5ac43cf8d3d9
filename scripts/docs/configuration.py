"""The generator of docs/reference/configuration.md, which reads the table of options."""

from collections.abc import Iterator
from typing import get_args

from dyn_cli.config.options import HELP_GROUPS
from dyn_cli.config.options.spec import CommandName, Option
from scripts.docs.markdown import format_names, format_plain_text, format_table

_COMMANDS = get_args(CommandName)

_INTRODUCTION = f"""\
# Configuration

This page lists the options of these commands: {format_names(_COMMANDS)}.
[Configuring a server](../guides/configuring.md) explains the syntax, and how the engine's own flags
are passed.

- You can set an option with its flag, with the environment variable under it, or in the `--config`
  file, where the key is the flag's name without the leading dashes. A flag overrides the variable,
  and the variable overrides the file.
- An option without a value is a switch, and `--no-NAME` turns it off.
- An option with the scope *pool* can differ between [pools](../guides/configuring.md#pools), and
  `dyn reload` can change it. An option with the scope *server* is fixed while the server runs."""


def render() -> Iterator[str]:
    yield _INTRODUCTION
    for title, options in HELP_GROUPS.items():
        yield f"## {title}"
        header = ["Option", "Default", "Description", "Scope", "Commands"]
        yield format_table(header, map(_format_row, options))


def _format_row(option: Option) -> list[str]:
    names = [f"--{option.name} {option.metavar}".rstrip()]
    if not option.command_line_only:
        names.append(option.env_var)
    description = format_plain_text(option.help)
    if option.aliases:
        description += f" Also spelled {format_names(f'--{alias}' for alias in option.aliases)}."
    if option.multi_node_only and "serve" in option.commands:
        also = " or `--nnodes`" if option.name.startswith("dyn-link-secret") else ""
        description += f" `dyn serve` takes this option only with `--dyn-ray`{also}."
    return [
        "<br>".join(f"`{name}`" for name in names),
        f"`{option.default_text}`" if option.default_text else "",
        description,
        option.scope,
        _format_commands(option),
    ]


def _format_commands(option: Option) -> str:
    accepting = [name for name in _COMMANDS if name in option.commands]
    others = [name for name in _COMMANDS if name not in option.commands]
    if not others:
        return "all"
    if len(others) < len(accepting):
        return f"all except {format_names(others)}"
    return format_names(accepting)
