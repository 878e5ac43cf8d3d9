"""The commands whose arguments typer passes through unparsed, because most are the engine's.

`dyn_cli.config` parses those arguments. This module builds the help and the shell completion of
such a command from the option table.
"""

import os
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

from typer.core import TyperCommand

from dyn_cli.config.options import GENERAL_GROUP, HELP_GROUPS, CommandName, Option, list_options

_HELP_ALL = "--help-all"
_HELP_FLAGS = ("-h", "--help", _HELP_ALL)
_ENGINE_FLAGS = "[ENGINE FLAGS]"


class PassthroughCommand(TyperCommand):
    """A command that leaves its raw arguments in `ctx.args`, and handles only `--help` itself."""

    command_name: CommandName
    usage: tuple[str, ...] = ("[MODEL]", "[OPTIONS]", _ENGINE_FLAGS)
    extra_options: tuple[Option, ...] = ()
    """Options that the command reads itself, and that are no settings of a server."""
    footer: str
    """The last paragraph of the help."""
    _shows_all_options = False

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.args = args
        own_args = list(takewhile(lambda arg: arg != "--", args))
        is_completing = ctx.resilient_parsing
        if is_completing or not any(arg in _HELP_FLAGS for arg in own_args):
            return args
        has_engine_flags = _ENGINE_FLAGS in self.usage
        self._shows_all_options = _HELP_ALL in own_args or not has_engine_flags
        print(self.get_help(ctx), flush=True)
        if has_engine_flags:
            _print_engine_flags([arg for arg in own_args if arg not in _HELP_FLAGS])
        raise SystemExit(0)

    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        candidates: dict[str, str | None] = {}
        if ctx.args[-1:] == ["--backend"]:
            from dyn_cli.backends.registry import list_backend_names

            candidates = dict.fromkeys(list_backend_names())
        elif incomplete.startswith("-"):
            options = [*self.extra_options, *list_options(self.command_name)]
            candidates = {f"--{option.name}": option.help for option in options}
        return [
            SimpleNamespace(value=value, help=summary, type="plain")
            for value, summary in candidates.items()
            if value.startswith(incomplete)
        ]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return list(self.usage)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, group in HELP_GROUPS.items():
            options = [*self.extra_options, *group] if title == GENERAL_GROUP else group
            rows = [_format_help_row(option) for option in options if self._shows(option)]
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)
        formatter.write_paragraph()
        hint = "" if self._shows_all_options else f" {_HELP_ALL} lists every option."
        formatter.write_text(self.footer + hint)

    def _shows(self, option: Option) -> bool:
        return self.command_name in option.commands and (option.common or self._shows_all_options)


class ServeCommand(PassthroughCommand):
    """`dyn serve`."""

    command_name = "serve"
    footer = (
        "Every other flag, and everything after --, is passed to the engine; --help with --backend "
        "NAME lists that engine's flags. Flags override environment variables (such as "
        "DYN_WORKERS), which override the --config file."
    )


class RunCommand(PassthroughCommand):
    """`dyn run`."""

    command_name = "run"
    usage = (*PassthroughCommand.usage, "--exec COMMAND")
    extra_options = (
        Option(
            "exec",
            "COMMAND",
            scope="server",
            commands=frozenset({"run"}),
            common=True,
            command_line_only=True,
            help="The shell command to run once the server is ready.",
        ),
    )
    footer = (
        "The server listens on a free port by default. COMMAND finds it through the environment "
        "variables OPENAI_BASE_URL, OPENAI_API_KEY, ANTHROPIC_BASE_URL, ANTHROPIC_API_KEY and "
        "DYN_URL. dyn exits with the exit status of COMMAND."
    )


class FrontendCommand(PassthroughCommand):
    """`dyn frontend`."""

    command_name = "frontend"
    usage = ("--dyn-discovery URL", "[OPTIONS]")
    footer = "A frontend gets each model's tokenizer and settings from that model's workers."


class WorkerCommand(PassthroughCommand):
    """`dyn worker`."""

    command_name = "worker"
    usage = ("[MODEL]", "--dyn-discovery URL", "[OPTIONS]", _ENGINE_FLAGS)
    footer = ServeCommand.footer


class CheckCommand(PassthroughCommand):
    """`dyn check`."""

    command_name = "check"
    usage = ("[MODEL]", "[OPTIONS]")
    footer = "No weights are loaded. The exit status is 1 if token ids or parsed outputs differ."


class VerifyCommand(PassthroughCommand):
    """`dyn verify`."""

    command_name = "verify"
    footer = "Every other flag is passed to the engine. The exit status is 1 if a check fails."


class DoctorCommand(PassthroughCommand):
    """`dyn doctor`."""

    command_name = "doctor"
    footer = (
        "Pass the arguments that you would pass to dyn serve. No weights are loaded. The exit "
        "status is 1 if a problem is found."
    )


def _print_engine_flags(args: list[str]) -> None:
    """Print the flags of the engine that `--backend` names, if `args` has that flag."""
    from dyn_cli.config.command_line import pop_flag_value

    backend, _ = pop_flag_value(args, "backend")
    if not backend:
        return
    from dyn_cli.commands.diagnostics.engine_help import format_engine_help
    from dyn_cli.core.errors import DynError

    python = pop_flag_value(args, "dyn-python")[0] or os.environ.get("DYN_PYTHON")
    try:
        text = (
            format_engine_help(backend.lower(), python, os.environ)
            or "  This backend lists no flags."
        )
    except DynError as error:
        text = f"  {error}"
    print(f"\nFlags of {backend}:\n{text}")


def _format_help_row(option: Option) -> tuple[str, str]:
    default = f" Default: {option.default_text}." if option.default_text else ""
    return f"--{option.name} {option.metavar}".rstrip(), option.help + default
