"""A command whose arguments typer must leave alone, since most of them are the engine's."""

from itertools import takewhile
from typing import Any

from typer.core import TyperCommand

from dyn_cli.config.options import GROUPS, Option

_EPILOGUE = (
    "Every other flag, and everything after --, goes to the engine's own parser. Flags beat "
    "variables (DYN_WORKERS, DYN_HTTP_PORT and so on), which beat the --config file."
)


class PassthroughCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if {"-h", "--help"} & set(takewhile("--".__ne__, args)):
            return super().parse_args(ctx, ["--help"])
        ctx.args = args
        return args

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[MODEL]", "[OPTIONS]", "[ENGINE FLAGS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, options in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([_row(option) for option in options])
        formatter.write_paragraph()
        formatter.write_text(_EPILOGUE)


def _row(option: Option) -> tuple[str, str]:
    shown = option.default and not isinstance(option.default, tuple)
    default = f" Default: {option.default}." if shown else ""
    return f"--{option.name} {option.metavar}".rstrip(), option.help + default
