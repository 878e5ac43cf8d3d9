"""The `dyn` command."""

import os
import sys
from typing import Annotated

import typer

from dyn_cli import __version__
from dyn_cli.cli.passthrough import PassthroughCommand
from dyn_cli.core.errors import ConfigError, DynError

# Plain help: rich's takes longer to import than the rest of `dyn --help` takes to run.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"dyn {__version__}")
        raise typer.Exit


@app.callback()
def dyn(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Serve a language model with one command."""


@app.command(cls=PassthroughCommand)
def serve(context: typer.Context) -> None:
    """Start a model's workers, frontend and router."""
    try:
        from dyn_cli.config.settings import resolve
        from dyn_cli.launcher.launch import launch

        launch(resolve(context.args, os.environ), os.environ)
    except KeyboardInterrupt:  # before the launcher handles signals, when nothing runs yet
        pass


def main() -> None:
    """The one place where an error becomes an exit status."""
    try:
        app(prog_name="dyn")
    except DynError as error:
        print(f"dyn: error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
