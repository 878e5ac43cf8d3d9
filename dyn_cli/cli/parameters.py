"""The typer parameters that several commands share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

if TYPE_CHECKING:
    from dyn_cli.commands.manage.selector import ServerSelector


def _complete_server_names() -> list[str]:
    from dyn_cli.launcher.admin.registry import ServerRegistry

    return list(ServerRegistry.open(os.environ).list_running())


def _check_port(port: int | None) -> int | None:
    if port is not None and not 0 < port < 2**16:
        raise typer.BadParameter("the value must be from 1 to 65535.")
    return port


JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ChartOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Save a chart of the results as a .svg, .png or .pdf file."),
]
ApiKeyOption = Annotated[
    str | None,
    typer.Option(
        metavar="KEY",
        help="The API key to send. If unset, dyn uses the key of your running server, or else "
        "DYN_API_KEY.",
    ),
]
ServerNameOption = Annotated[
    str | None,
    typer.Option(
        "--dyn-name",
        metavar="NAME",
        envvar="DYN_NAME",
        help="The name of the server, if several are running. `dyn status` lists the names.",
        autocompletion=_complete_server_names,
    ),
]
PortOption = Annotated[
    int | None,
    typer.Option(
        "--port", metavar="PORT", callback=_check_port, help="The server's port on this machine."
    ),
]
UrlOption = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="The server's URL. If unset, dyn uses DYN_URL, or else your running server.",
    ),
]
ModelOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The model to request. If unset, dyn uses the first one that the server lists.",
    ),
]


_Value = TypeVar("_Value")


def select_server(name: str | None, port: int | None, url: str | None) -> "ServerSelector":
    """Return the server that --dyn-name, --port or --url chooses."""
    from dyn_cli.commands.manage.selector import ServerSelector  # it imports httpx, which is slow

    return ServerSelector.resolve(name, port, url, os.environ)


def make_int_option(summary: str, *flags: str, minimum: int = 1) -> Any:
    """Return a typer option for a whole number of `minimum` or more."""

    # typer's own `min=` would print the range in every line of the help.
    def check(value: int | None) -> int | None:
        if value is not None and not minimum <= value < 2**31:
            raise typer.BadParameter(f"the value must be from {minimum} to {2**31 - 1}.")
        return value

    return typer.Option(*flags, callback=check, metavar="N", help=summary)


def make_float_option(summary: str, metavar: str = "X") -> Any:
    """Return a typer option for a number of 0 or more."""

    def check(value: float | None) -> float | None:
        if value is not None and not value >= 0:  # NaN fails this comparison too
            raise typer.BadParameter("the value must be a number of 0 or more.")
        return value

    return typer.Option(callback=check, metavar=metavar, help=summary)


def parse_parameter(parse: Callable[[str], _Value], text: str, name: str) -> _Value:
    """Return `parse(text)`, and report a `ValueError` as a usage error in the parameter `name`."""
    try:
        return parse(text)
    except ValueError as error:
        raise typer.BadParameter(f"the value {error}.", param_hint=name) from None
