"""Commands whose arguments typer must leave alone, since most of them are the engine's."""

import os
from collections.abc import Collection
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

from typer.core import TyperCommand

from dyn_cli.config.options import (
    CHECK_OPTIONS,
    COMMON_OPTIONS,
    GROUPS,
    NOT_FOR_VERIFY,
    OPTIONS,
    ROLE_OPTIONS,
    Option,
)
from dyn_cli.core.sizes import format_size

_HELP, _ALL = {"-h", "--help"}, "--help-all"
_EXEC = Option("exec", "COMMAND", "A shell command to run once the tree is ready.")


class _PassthroughCommand(TyperCommand):
    usage: tuple[str, ...] = ("[MODEL]", "[OPTIONS]", "[ENGINE FLAGS]")
    taken: Collection[str] = ROLE_OPTIONS["serve"]
    own: tuple[Option, ...] = ()
    closing: str
    _shown: Collection[str] = COMMON_OPTIONS

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.args, typed = args, list(takewhile("--".__ne__, args))
        if ctx.resilient_parsing or not {*_HELP, _ALL} & {*typed}:  # the first is completion
            return args
        if _ALL in typed or "[ENGINE FLAGS]" not in self.usage:
            self._shown = OPTIONS
        print(self.get_help(ctx), flush=True)
        if "[ENGINE FLAGS]" in self.usage:
            _print_engine_flags([arg for arg in typed if arg not in (*_HELP, _ALL)])
        raise SystemExit(0)

    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        if ctx.args[-1:] == ["--backend"]:
            from dyn_cli.backends.registry import backend_names

            names = (name for name in backend_names() if name.startswith(incomplete))
            return [SimpleNamespace(value=name, help=None, type="plain") for name in names]
        options = [*self.own, *(OPTIONS[name] for name in self.taken)]
        return [
            SimpleNamespace(value=flag, help=option.help, type="plain")
            for option in options
            if incomplete.startswith("-") and (flag := f"--{option.name}").startswith(incomplete)
        ]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return list(self.usage)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, options in GROUPS.items():
            shown = [o for o in options if o.name in self.taken and o.name in self._shown]
            if shown := [*self.own, *shown] if title == "This command" else shown:
                with formatter.section(title):
                    formatter.write_dl(list(map(_row, shown)))
        formatter.write_paragraph()
        more = f" {_ALL} lists every option." if self._shown is not OPTIONS else ""
        formatter.write_text(self.closing + more)


class ServeCommand(_PassthroughCommand):
    closing = (
        "Every other flag, and everything after --, goes to the engine; --help with --backend "
        "lists those. Flags beat variables (DYN_WORKERS and so on), which beat the --config file."
    )


class RunCommand(_PassthroughCommand):
    usage = (*ServeCommand.usage, "--exec COMMAND")
    taken = ROLE_OPTIONS["serve"] - {"dyn-detach"}
    own = (_EXEC,)
    closing = (
        "The port is a free one. The command gets OPENAI_BASE_URL, OPENAI_API_KEY, "
        "ANTHROPIC_BASE_URL, ANTHROPIC_API_KEY and DYN_URL, and its exit status is dyn's."
    )


class FrontendCommand(_PassthroughCommand):
    usage = ("--dyn-discovery URL", "[OPTIONS]")
    taken = ROLE_OPTIONS["frontend"]
    closing = "It takes each model's tokenizer and settings from its workers."


class WorkerCommand(ServeCommand):
    usage = ("[MODEL]", "--dyn-discovery URL", "[OPTIONS]", "[ENGINE FLAGS]")
    taken = ROLE_OPTIONS["worker"]


class CheckCommand(_PassthroughCommand):
    usage = ("[MODEL]", "[OPTIONS]")
    taken = CHECK_OPTIONS
    closing = "It loads no weights. The exit status is 1 if token ids or parsed results differ."


class VerifyCommand(_PassthroughCommand):
    taken = ROLE_OPTIONS["serve"] - set(NOT_FOR_VERIFY)
    closing = "Every other flag goes to the engine. The exit status is 1 if a check fails."


class DoctorCommand(_PassthroughCommand):
    closing = "It takes what dyn serve does, and loads no weights. A problem gives exit status 1."


def _print_engine_flags(args: list[str]) -> None:
    from dyn_cli.config.command_line import pop_flag_value

    if backend := pop_flag_value(args, "backend")[0]:
        from dyn_cli.commands.diagnostics.engine_help import engine_help
        from dyn_cli.core.errors import DynError

        python = pop_flag_value(args, "dyn-python")[0] or os.environ.get("DYN_PYTHON")
        try:
            text = engine_help(backend.lower(), python, os.environ) or "  It lists none."
        except DynError as error:
            text = f"  {error}"
        print(f"\nFlags of {backend}:\n{text}")


def _row(option: Option) -> tuple[str, str]:
    shown = option.default and option.arity == "one"
    value = format_size(option.default) if shown and option.metavar == "SIZE" else option.default
    default = f" Default: {value}." if shown else ""
    return f"--{option.name} {option.metavar}".rstrip(), option.help + default
