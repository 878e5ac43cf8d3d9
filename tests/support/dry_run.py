"""Resolves and plans a launch in-process, and returns what `--dry-run --json` would print."""

import json

from dyn_cli.config.resolution import resolve_settings
from dyn_cli.launcher.devices.machine import Machine
from dyn_cli.launcher.planning.dry_run import format_dry_run
from dyn_cli.launcher.planning.pools import plan_pools


def dry_run(*args, **environ):
    environ = {"DYN_BACKEND": "vllm", **environ}
    settings = resolve_settings(["--dry-run", "--json", *args], environ)
    return json.loads(format_dry_run(settings, plan_pools(settings, Machine([], [0]), environ)))


def value_of(report, name):
    return report["settings"][name]["value"]
