"""The command lines that change the models of a running server."""

import os
from pathlib import Path
from typing import Annotated

import typer

from dyn_cli.cli.parameters import JsonFlag, PortOption, ServerNameOption, UrlOption, select_server

_AdapterName = Annotated[
    str, typer.Argument(metavar="ADAPTER", help="The name that requests give as their model.")
]
_Model = Annotated[
    str | None, typer.Option(metavar="NAME", help="The model to change, if the server has several.")
]


def unload(
    pool: Annotated[
        str | None,
        typer.Option(
            "--pool",
            "--model",
            metavar="NAME",
            help="The pool or the model to unload, if the server has several.",
        ),
    ] = None,
    name: ServerNameOption = None,
    port: PortOption = None,
    url: UrlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Stop the workers of a model that is loaded on demand, until its next request."""
    from dyn_cli.commands.manage.control import change_server
    from dyn_cli.ipc.admin import UnloadRequest

    change_server(UnloadRequest(pool), select_server(name, port, url), os.environ, as_json=as_json)


def load_lora(
    adapter: _AdapterName,
    directory: Annotated[
        Path, typer.Argument(help="The directory that PEFT saved the adapter to.")
    ],
    model: _Model = None,
    name: ServerNameOption = None,
    port: PortOption = None,
    url: UrlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Load a LoRA adapter into a running server, or replace the one of that name."""
    from dyn_cli.commands.manage.control import change_server
    from dyn_cli.ipc.admin import AdapterRequest

    request = AdapterRequest(adapter, str(directory.absolute()), model)
    change_server(request, select_server(name, port, url), os.environ, as_json=as_json)


def unload_lora(
    adapter: _AdapterName,
    name: ServerNameOption = None,
    port: PortOption = None,
    url: UrlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Unload a LoRA adapter from a running server. Its open requests finish."""
    from dyn_cli.commands.manage.control import change_server
    from dyn_cli.ipc.admin import AdapterRequest

    change_server(
        AdapterRequest(adapter, None), select_server(name, port, url), os.environ, as_json=as_json
    )


def update_weights(
    directory: Annotated[Path, typer.Argument(help="The directory of the new safetensors files.")],
    version: Annotated[
        str | None,
        typer.Option(
            metavar="LABEL",
            help="The label in each response's x-dyn-weight-version header. If unset, a digest.",
        ),
    ] = None,
    all_at_once: Annotated[
        bool,
        typer.Option(
            "--all-at-once",
            help="Update all workers together, so that no new request gets the old weights.",
        ),
    ] = False,
    model: _Model = None,
    name: ServerNameOption = None,
    port: PortOption = None,
    url: UrlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Replace the weights of a running server's model, one worker at a time."""
    from dyn_cli.commands.manage.control import change_server
    from dyn_cli.ipc.admin import WeightsRequest

    request = WeightsRequest(str(directory.absolute()), version, not all_at_once, model)
    change_server(request, select_server(name, port, url), os.environ, as_json=as_json)


COMMANDS = (unload, load_lora, unload_lora, update_weights)
