"""The generator of docs/reference/cli.md, which reads the same records as `dyn COMMAND --help`."""

import inspect
from collections.abc import Iterator
from typing import Any

import typer

from dyn_cli.cli.main import app
from dyn_cli.cli.passthrough import PassthroughCommand
from scripts.docs.markdown import format_names, format_plain_text, format_table

_INTRODUCTION = """\
# Commands

Every command takes `-h` or `--help`. Commands write their results to standard output and their
messages to standard error."""


def render() -> Iterator[str]:
    root: Any = typer.main.get_command(app)
    yield _INTRODUCTION
    yield format_table(
        ["Command", "Description"],
        (
            [f"[`dyn {name}`](#dyn-{name})", _get_description(command).partition("\n\n")[0]]
            for name, command in root.commands.items()
        ),
    )
    yield "## Options of `dyn` itself"
    yield _format_parameters(root)
    for name, command in root.commands.items():
        usage = " ".join(["dyn", name, *command.collect_usage_pieces(typer.Context(command))])
        usage = usage.replace("{", "").replace("}", "")  # typer's mark of a required argument
        yield f"## `dyn {name}`"
        yield f"```sh\n{usage}\n```"
        yield _get_description(command)
        if isinstance(command, PassthroughCommand):
            yield from _describe_passthrough_command(command)
        else:
            yield _format_parameters(command)


def _get_description(command: Any) -> str:
    return format_plain_text(inspect.cleandoc(command.help))


def _describe_passthrough_command(command: PassthroughCommand) -> Iterator[str]:
    """Describe a command that parses dyn's server options itself, without typer."""
    yield format_plain_text(command.footer)
    yield "[Configuration](configuration.md) lists the options, and the commands that take each."
    if command.extra_options:
        rows = (
            [f"`--{option.name} {option.metavar}`", format_plain_text(option.help)]
            for option in command.extra_options
        )
        yield format_table(["Additional option", "Description"], rows)


def _format_parameters(command: Any) -> str:
    rows = (
        [
            _format_name(parameter),
            _format_default(parameter),
            format_plain_text(parameter.help or ""),
        ]
        for parameter in command.params
    )
    return format_table(["Argument or option", "Default", "Description"], rows)


def _format_name(parameter: Any) -> str:
    if not parameter.opts[0].startswith("-"):
        return f"`{parameter.metavar or parameter.name.upper()}`"
    metavar = "" if isinstance(parameter.default, bool) else parameter.metavar or ""
    return format_names(f"{flag} {metavar}".rstrip() for flag in parameter.opts)


def _format_default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    if parameter.envvar:
        return f"`${parameter.envvar}`"
    if parameter.default is None or parameter.default is False:
        return ""
    return f"`{parameter.default}`"
