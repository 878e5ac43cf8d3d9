"""Parameters that several commands have."""

from pathlib import Path
from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Chart = Annotated[Path | None, typer.Option(help="Draw a chart: .svg, .png or .pdf.")]
ApiKey = Annotated[
    str | None, typer.Option(metavar="KEY", envvar="DYN_API_KEY", help="If the server wants one.")
]
TreeName = Annotated[
    str | None,
    typer.Option("--dyn-name", metavar="NAME", envvar="DYN_NAME", help="Which tree, of several."),
]
Url = Annotated[
    str | None, typer.Option("--url", metavar="URL", help="Default: DYN_URL, or your running tree.")
]
ModelName = Annotated[
    str | None, typer.Option(metavar="NAME", help="Default: the first that the server lists.")
]


def count(summary: str, *names: str, least: int = 1) -> Any:
    return typer.Option(*names, min=least, max=2**31 - 1, metavar="N", help=summary)


def number(summary: str) -> Any:
    return typer.Option(min=0, metavar="X", help=summary)
