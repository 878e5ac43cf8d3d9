"""The commands for a tree that is running."""

import json
import os
from typing import Annotated

import typer

from dyn_cli.cli.parameters import ApiKey, Json, ModelName, TreeName, Url, count, number


def status(name: TreeName = None, as_json: Json = False) -> None:
    """Show running trees; exit with 1 unless they are ready."""
    from dyn_cli.commands.manage import control

    raise typer.Exit(0 if control.status(name, os.environ, as_json=as_json) else 1)


def wait(
    name: TreeName = None,
    timeout: Annotated[float | None, number("Give up after so many seconds.")] = None,
    as_json: Json = False,
) -> None:
    """Wait until a tree is ready, and print its URL."""
    from dyn_cli.commands.manage import control

    about = control.wait(name, os.environ, timeout)
    print(json.dumps(about.facts()) if as_json else about.url)


def logs(
    name: TreeName = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it ends.")] = False,
) -> None:
    """Print the log of a detached tree, running or ended."""
    from dyn_cli.commands.manage import control

    control.logs(name, os.environ, follow=follow)


def stop(
    name: TreeName = None,
    force: Annotated[bool, typer.Option("--force", help="Do not wait for open requests.")] = False,
) -> None:
    """Drain a tree, and return once it has gone."""
    from dyn_cli.commands.manage import control

    control.stop(name, os.environ, force=force)


def scale(
    workers: Annotated[int, typer.Argument(min=1, max=1024, metavar="N")],
    pool: Annotated[str | None, typer.Option(metavar="NAME", help="Which, of several.")] = None,
    name: TreeName = None,
    as_json: Json = False,
) -> None:
    """Add or drain workers until there are N."""
    from dyn_cli.commands.manage import control
    from dyn_cli.ipc.admin import ScaleRequest

    control.change(ScaleRequest(workers, pool), name, os.environ, as_json=as_json)


def reload(name: TreeName = None, as_json: Json = False) -> None:
    """Reread the config file, and replace the workers one at a time."""
    from dyn_cli.commands.manage import control
    from dyn_cli.ipc.admin import ReloadRequest

    control.change(ReloadRequest(), name, os.environ, as_json=as_json)


def top(
    name: TreeName = None,
    url: Url = None,
    api_key: ApiKey = None,
    interval: Annotated[float, typer.Option(min=0.1, max=3600, help="In seconds.")] = 1,
    once: Annotated[bool, typer.Option("--once", help="Print one table.")] = False,
) -> None:
    """Watch every worker and rank."""
    from dyn_cli.commands.manage.servers import find_address
    from dyn_cli.commands.manage.top import top

    top(find_address(url, name, api_key, os.environ), interval, once=once)


def chat(
    question: Annotated[
        list[str] | None, typer.Argument(help="For one answer. Piped text is added to it.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    max_tokens: Annotated[int | None, count("For each answer.")] = None,
    temperature: Annotated[float | None, number("Default: the model's.")] = None,
    model: ModelName = None,
    name: TreeName = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Chat with a running server."""
    from dyn_cli.commands.manage.chat import chat
    from dyn_cli.commands.manage.servers import find_address

    fields = {"model": model, "max_tokens": max_tokens, "temperature": temperature}
    chat(find_address(url, name, api_key, os.environ), " ".join(question or ()), system, fields)


COMMANDS = (status, wait, logs, stop, scale, reload, top, chat)
