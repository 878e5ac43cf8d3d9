"""Runs a `dyn` command inside the test's own process, which saves the start of an interpreter."""

import contextlib
import io
import os
import subprocess
import sys
from unittest import mock

from dyn_cli.cli.main import run
from tests.support.server import environment


def invoke_dyn(*args, env=None):
    """Like `run_dyn`, for commands that read no input and do not become a server themselves."""
    argv = ["dyn", *map(str, args)]
    stdout, stderr = io.StringIO(), io.StringIO()
    status = 0
    with (
        mock.patch.dict(os.environ, environment(**env or {}), clear=True),
        mock.patch.object(sys, "argv", argv),
        mock.patch.object(sys, "excepthook"),  # typer installs its own
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            run()
        except SystemExit as error:
            status = error.code or 0
    return subprocess.CompletedProcess(argv, status, stdout.getvalue(), stderr.getvalue())
