"""The commands that finish without a server."""

from typer.testing import CliRunner

from dyn_cli import __version__
from dyn_cli.cli.main import app
from dyn_cli.core.errors import ConfigError


def test_the_version_flag_prints_the_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"dyn {__version__}\n")


def test_dyn_run_without_a_command_names_the_missing_flag():
    error = CliRunner().invoke(app, ["run"]).exception
    assert isinstance(error, ConfigError)
    assert "--exec" in str(error)
