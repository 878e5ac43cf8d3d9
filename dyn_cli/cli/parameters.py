"""Parameters that several commands have."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer


def _tree_names() -> list[str]:
    from dyn_cli.launcher.admin.registry import ServerRegistry

    return list(ServerRegistry.open(os.environ).running())


Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Chart = Annotated[Path | None, typer.Option(help="Draw a chart: .svg, .png or .pdf.")]
ApiKey = Annotated[
    str | None, typer.Option(metavar="KEY", help="Default: your tree's, or DYN_API_KEY.")
]
TreeName = Annotated[
    str | None,
    typer.Option(
        "--dyn-name",
        metavar="NAME",
        envvar="DYN_NAME",
        help="Which tree, of several.",
        autocompletion=_tree_names,
    ),
]
Url = Annotated[
    str | None, typer.Option("--url", metavar="URL", help="Default: DYN_URL, or your running tree.")
]
ModelName = Annotated[
    str | None, typer.Option(metavar="NAME", help="Default: the first that the server lists.")
]


def count(summary: str, *names: str, least: int = 1) -> Any:
    """It checks the range itself, since typer would print that in every line of the help."""

    def check(value: int | None) -> int | None:
        if value is not None and not least <= value < 2**31:
            raise typer.BadParameter(f"it must be from {least} to {2**31 - 1}.")
        return value

    return typer.Option(*names, callback=check, metavar="N", help=summary)


def number(summary: str) -> Any:
    def check(value: float | None) -> float | None:
        if value is not None and not value >= 0:
            raise typer.BadParameter("it must not be negative.")
        return value

    return typer.Option(callback=check, metavar="X", help=summary)
