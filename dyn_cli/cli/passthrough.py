"""Commands whose arguments typer must leave alone, since most of them are the engine's."""

from collections.abc import Container
from itertools import takewhile
from typing import Any

from typer.core import TyperCommand

from dyn_cli.config.options import CHECK_OPTIONS, GROUPS, NOT_FOR_VERIFY, OPTIONS, Option
from dyn_cli.core.sizes import size_text


class _PassthroughCommand(TyperCommand):
    usage: tuple[str, ...]
    shown: Container[str]
    closing: str

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if {"-h", "--help"} & set(takewhile("--".__ne__, args)):
            return super().parse_args(ctx, ["--help"])
        ctx.args = args
        return args

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return list(self.usage)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, options in GROUPS.items():
            if rows := [_row(option) for option in options if option.name in self.shown]:
                with formatter.section(title):
                    formatter.write_dl(rows)
        formatter.write_paragraph()
        formatter.write_text(self.closing)


class ServeCommand(_PassthroughCommand):
    usage = ("[MODEL]", "[OPTIONS]", "[ENGINE FLAGS]")
    shown = OPTIONS
    closing = (
        "Every other flag, and everything after --, goes to the engine's own parser; "
        "docs/backends.md lists those of transformers and sim. Flags beat variables (DYN_WORKERS, "
        "DYN_HTTP_PORT and so on), which beat the --config file."
    )


class CheckCommand(_PassthroughCommand):
    usage = ("[MODEL]", "[OPTIONS]")
    shown = CHECK_OPTIONS
    closing = "It loads no weights. The exit status is 1 if token ids or parsed results differ."


class VerifyCommand(_PassthroughCommand):
    usage = ServeCommand.usage
    shown = OPTIONS.keys() - NOT_FOR_VERIFY
    closing = "Every other flag goes to the engine. The exit status is 1 if a check fails."


def _row(option: Option) -> tuple[str, str]:
    shown = option.default and option.arity == "one"
    value = size_text(option.default) if shown and option.metavar == "SIZE" else option.default
    default = f" Default: {value}." if shown else ""
    return f"--{option.name} {option.metavar}".rstrip(), option.help + default
