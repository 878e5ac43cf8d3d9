"""The `dyn` command and its list of subcommands."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from dyn_cli import __version__
from dyn_cli.cli import manage, models
from dyn_cli.cli.bench import bench
from dyn_cli.cli.parameters import JsonFlag
from dyn_cli.cli.passthrough import (
    CheckCommand,
    DoctorCommand,
    FrontendCommand,
    RunCommand,
    ServeCommand,
    VerifyCommand,
    WorkerCommand,
)
from dyn_cli.cli.replay import replay
from dyn_cli.core.errors import ConfigError, DynError
from dyn_cli.core.paths import expand_user_path

# The help is plain text, because importing rich would more than double the time of `dyn --help`.
app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"dyn {__version__}")
        raise typer.Exit


@app.callback()
def dyn(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Print dyn's version and exit."),
    ] = False,
) -> None:
    """Serve a language model with one command."""


@app.command(cls=ServeCommand)
def serve(context: typer.Context) -> None:
    """Serve a model over an OpenAI-compatible API."""
    from dyn_cli.launcher.main import launch

    raise typer.Exit(launch(context.args, os.environ))


@app.command("run", cls=RunCommand)
def run_with_server(context: typer.Context) -> None:
    """Serve a model for as long as a shell command runs."""
    from dyn_cli.config.command_line import pop_flag_value
    from dyn_cli.launcher.main import launch

    command, args = pop_flag_value(context.args, "exec")
    if not (command and command.strip()):
        raise ConfigError("dyn run needs --exec 'COMMAND', in quotes.")
    raise typer.Exit(launch(args, os.environ, "serve", command))


@app.command(cls=FrontendCommand)
def frontend(context: typer.Context) -> None:
    """Serve the HTTP API for workers that register in etcd."""
    from dyn_cli.launcher.main import launch

    raise typer.Exit(launch(context.args, os.environ, "frontend"))


@app.command(cls=WorkerCommand)
def worker(context: typer.Context) -> None:
    """Start a model's workers, and register them in etcd."""
    from dyn_cli.launcher.main import launch

    raise typer.Exit(launch(context.args, os.environ, "worker"))


for command in (*manage.COMMANDS, *models.COMMANDS):
    app.command()(command)


@app.command(cls=DoctorCommand)
def doctor(context: typer.Context) -> None:
    """Find problems that would keep a model from being served."""
    from dyn_cli.commands.diagnostics.doctor import doctor

    raise typer.Exit(0 if doctor(context.args, os.environ) else 1)


@app.command(cls=CheckCommand)
def check(context: typer.Context) -> None:
    """Compare dyn's tokenizing and parsing with the engine's."""
    from dyn_cli.commands.diagnostics.check import check
    from dyn_cli.config.resolution import resolve_settings

    raise typer.Exit(0 if check(resolve_settings(context.args, os.environ), os.environ) else 1)


@app.command(cls=VerifyCommand)
def verify(context: typer.Context) -> None:
    """Start a backend and run the conformance suite against it."""
    from dyn_cli.commands.verify.command import run_verify

    raise typer.Exit(0 if run_verify(context.args, os.environ) else 1)


@app.command()
def backends(
    python: Annotated[
        str | None,
        typer.Option(
            "--dyn-python",
            metavar="PATH",
            envvar="DYN_PYTHON",
            help="Look for engines in this Python interpreter or virtual environment.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the backends, their versions and their features."""
    from dyn_cli.commands.diagnostics.backends import list_backends

    print(list_backends(python, as_json=as_json))


@app.command()
def cache(
    directory: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="The directory that was given to --dyn-kv-disk-dir."),
    ],
    verify: Annotated[
        bool,
        typer.Option("--verify", help="Check every KV cache block, and remove the damaged ones."),
    ] = False,
    clear: Annotated[bool, typer.Option("--clear", help="Remove every KV cache block.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show, verify or clear a KV cache on disk."""
    from dyn_cli.commands.cache import run_cache

    is_intact = run_cache(expand_user_path(directory), verify=verify, clear=clear, as_json=as_json)
    raise typer.Exit(0 if is_intact else 1)


app.command()(bench)
app.command()(replay)


def run() -> None:
    """Run the command line. This is the one place where an error becomes an exit status."""
    try:
        app(prog_name="dyn")
    except DynError as error:
        print(f"dyn: error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
