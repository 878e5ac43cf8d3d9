"""The commands that inspect, change or talk to a running server."""

import json
import os
from typing import Annotated

import typer

from dyn_cli.cli.parameters import (
    ApiKeyOption,
    JsonFlag,
    ModelOption,
    PortOption,
    ServerNameOption,
    UrlOption,
    make_float_option,
    make_int_option,
    parse_parameter,
    select_server,
)


def status(
    name: ServerNameOption = None,
    port: PortOption = None,
    url: UrlOption = None,
    api_key: ApiKeyOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the running servers and their workers.

    The exit status is 1 unless every server shown is ready. With --port or --url, the server may
    also be another user's, in a container, or on another machine.
    """
    from dyn_cli.commands.manage.status import show_status

    is_ready = show_status(select_server(name, port, url), api_key, os.environ, as_json=as_json)
    raise typer.Exit(0 if is_ready else 1)


def wait(
    name: ServerNameOption = None,
    port: PortOption = None,
    url: UrlOption = None,
    timeout: Annotated[
        float | None,
        make_float_option("Fail if the server is not ready after this many seconds.", "SECONDS"),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Wait until a server is ready, and print its URL.

    With --port or --url, the server may be any that has a /health route.
    """
    from dyn_cli.commands.manage.control import wait_until_ready

    summary = wait_until_ready(select_server(name, port, url), os.environ, timeout)
    print(json.dumps(summary) if as_json else summary["url"])


def logs(
    name: ServerNameOption = None,
    port: PortOption = None,
    url: UrlOption = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new lines until the server exits.")
    ] = False,
) -> None:
    """Print the log of a server started with --dyn-detach.

    The log stays available after the server has exited.
    """
    from dyn_cli.commands.manage.control import print_logs

    print_logs(select_server(name, port, url), os.environ, follow=follow)


def stop(
    name: ServerNameOption = None,
    port: PortOption = None,
    url: UrlOption = None,
    force: Annotated[
        bool, typer.Option("--force", help="Stop at once, and abort the running requests.")
    ] = False,
) -> None:
    """Stop a server once its running requests have finished.

    Requests get up to the server's --dyn-drain-timeout. The command returns when the server has
    exited.
    """
    from dyn_cli.commands.manage.control import stop_server

    stop_server(select_server(name, port, url), os.environ, force=force)


def scale(
    workers: Annotated[
        str,
        typer.Argument(
            metavar="N", help="The new number of workers, or a range such as 1..8 to autoscale in."
        ),
    ],
    pool: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The pool to scale, if the server has several."),
    ] = None,
    name: ServerNameOption = None,
    port: PortOption = None,
    url: UrlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Change the number of workers of a running server.

    A worker that is removed first migrates or finishes its requests.
    """
    from dyn_cli.commands.manage.control import change_server
    from dyn_cli.core.scaling import WorkerRange
    from dyn_cli.ipc.admin import ScaleRequest

    limits = parse_parameter(WorkerRange.parse, workers, "N")
    request = ScaleRequest(limits.low, pool, None if limits.is_fixed else limits.high)
    change_server(request, select_server(name, port, url), os.environ, as_json=as_json)


def reload(
    name: ServerNameOption = None,
    port: PortOption = None,
    url: UrlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Apply a changed config file to a running server.

    The workers are replaced one at a time.
    """
    from dyn_cli.commands.manage.control import change_server
    from dyn_cli.ipc.admin import ReloadRequest

    change_server(ReloadRequest(), select_server(name, port, url), os.environ, as_json=as_json)


def top(
    name: ServerNameOption = None,
    port: PortOption = None,
    url: UrlOption = None,
    api_key: ApiKeyOption = None,
    interval: Annotated[
        float,
        typer.Option(
            min=0.1, max=3600, metavar="SECONDS", help="The number of seconds between updates."
        ),
    ] = 1,
    once: Annotated[bool, typer.Option("--once", help="Print one table and exit.")] = False,
) -> None:
    """Watch each worker's load, throughput and KV cache."""
    from dyn_cli.commands.manage.servers import find_address
    from dyn_cli.commands.manage.top import run_top

    run_top(find_address(select_server(name, port, url), api_key, os.environ), interval, once=once)


def chat(
    question: Annotated[
        list[str] | None,
        typer.Argument(
            help="A single prompt, to which piped input is appended. Without a prompt, the chat "
            "is interactive."
        ),
    ] = None,
    system: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="The system prompt that begins the conversation."),
    ] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE",
            help="An image's file or URL to attach to the first message. Repeat it for several.",
        ),
    ] = None,
    max_tokens: Annotated[
        int | None, make_int_option("The maximum number of tokens in each response.")
    ] = None,
    temperature: Annotated[
        float | None,
        make_float_option("The sampling temperature. If unset, the model's default applies."),
    ] = None,
    model: ModelOption = None,
    name: ServerNameOption = None,
    port: PortOption = None,
    url: UrlOption = None,
    api_key: ApiKeyOption = None,
) -> None:
    """Chat with the model of a running server."""
    from dyn_cli.commands.manage.chat import run_chat
    from dyn_cli.commands.manage.servers import find_address

    address = find_address(select_server(name, port, url), api_key, os.environ)
    fields = {"model": model, "max_tokens": max_tokens, "temperature": temperature}
    run_chat(address, " ".join(question or ()), system, fields, image or ())


def explain(
    earlier: Annotated[
        str, typer.Argument(metavar="EARLIER", help="A JSON file with the first request's body.")
    ],
    later: Annotated[
        str, typer.Argument(metavar="LATER", help="A JSON file with the second request's body.")
    ],
    api: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The API of both bodies: chat, completions, responses, messages or invocations. "
            "If unset, it is detected from their fields.",
        ),
    ] = None,
    name: ServerNameOption = None,
    port: PortOption = None,
    url: UrlOption = None,
    api_key: ApiKeyOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show why a request misses an earlier one's prefix cache.

    A running server renders both requests, and names the message or tool at which their prompts
    part. It generates nothing.
    """
    from dyn_cli.commands.manage.explain import run_explain
    from dyn_cli.commands.manage.servers import find_address

    address = find_address(select_server(name, port, url), api_key, os.environ)
    run_explain(address, earlier, later, api, as_json=as_json)


COMMANDS = (status, wait, logs, stop, scale, reload, top, chat, explain)
