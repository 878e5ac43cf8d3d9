"""`dyn doctor`, which finds what would keep `dyn serve` from working, and names each fix."""

import asyncio
import resource
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Literal

import msgspec

from dyn_cli.backends.registry import list_backend_names, load_backend
from dyn_cli.config.resolution import resolve_settings
from dyn_cli.config.settings import ServerSettings
from dyn_cli.core.errors import DynError
from dyn_cli.core.sizes import format_size
from dyn_cli.launcher.admin.run_dir import open_run_dir
from dyn_cli.launcher.console.plain import SilentConsole, write_line
from dyn_cli.launcher.context import LaunchContext, open_launch_context
from dyn_cli.launcher.devices.machine import CUDA_VARIABLE, Machine, inspect_machine
from dyn_cli.launcher.executors.base import Executor, check_pools_fit
from dyn_cli.launcher.listener import listen
from dyn_cli.launcher.main import create_executor
from dyn_cli.launcher.models.gguf_names import parse_hub_gguf
from dyn_cli.launcher.models.source import ModelSource
from dyn_cli.launcher.planning.interpreter import Interpreter
from dyn_cli.launcher.planning.kv_offload import check_tiers
from dyn_cli.launcher.planning.pools import PoolPlan, plan_pools
from dyn_cli.launcher.planning.preflight import Preflight
from dyn_cli.process.limits import read_available_memory

_MIN_OPEN_FILES = 8192
_MIN_SHARED_MEMORY_BYTES = 2**30


class Finding(msgspec.Struct, frozen=True):
    """One row of the report. Only a `problem` makes the command fail."""

    check: str
    result: Literal["ok", "note", "warning", "problem"]
    detail: str


def doctor(args: Sequence[str], environ: Mapping[str, str]) -> bool:
    """Print the report, and return whether `dyn serve` could start with the same arguments."""
    settings = resolve_settings(args, environ)
    findings = []

    def report(finding: Finding) -> None:
        findings.append(finding)
        if not settings.json:
            write_line(sys.stdout, f"{finding.result:9}{finding.check:14}{finding.detail}")

    asyncio.run(_run_checks(settings, environ, report))
    is_ok = all(finding.result != "problem" for finding in findings)
    if settings.json:
        write_line(sys.stdout, msgspec.json.encode({"ok": is_ok, "checks": findings}).decode())
    return is_ok


async def _run_checks(
    settings: ServerSettings, environ: Mapping[str, str], report: Callable[[Finding], None]
) -> None:
    machine = inspect_machine(environ)
    try:
        pools = plan_pools(settings, machine, environ)
    except DynError as error:
        report(Finding("settings", "problem", str(error)))
        return
    with open_run_dir(None) as run_dir:
        async with open_launch_context(
            settings, environ, machine, SilentConsole(), run_dir
        ) as context:
            executor = create_executor(context)
            for finding in _check_machine(context, executor, pools):
                report(finding)
            for finding in await _check_launch(context, executor, pools):
                report(finding)


def _check_machine(
    context: LaunchContext, executor: Executor, pools: Sequence[PoolPlan]
) -> Iterator[Finding]:
    """Check this machine. Its engines, GPUs and KV tiers matter only if the workers run here."""
    if executor.is_local:
        yield from _check_engines(pools)
        yield from _check_gpus(context.machine, context.environ)
    else:
        detail = "The workers run on the Ray cluster, so this machine's GPUs are not checked."
        yield Finding("GPUs", "note", detail)
    yield Finding("memory", "ok", f"{format_size(read_available_memory())} available")
    yield _check_open_files()
    if executor.is_local:
        yield from _check_shared_memory(context.machine)
        yield from _check_kv_tiers(context.settings)
    yield _check_port(context.settings)


def _check_engines(pools: Sequence[PoolPlan]) -> Iterator[Finding]:
    """List every engine. `_check_launch` reports a problem if a missing one is actually needed."""
    for given in dict.fromkeys(pool.settings.python for pool in pools):
        try:
            python = Interpreter.find(given)
            yield Finding("interpreter", "ok", python.path)
            for name in list_backend_names():
                yield from _check_engine(name, python)
        except DynError as error:
            yield Finding("interpreter", "problem", str(error))


def _check_engine(name: str, python: Interpreter) -> Iterator[Finding]:
    try:
        backend = load_backend(name)
    except DynError as error:
        yield Finding(name, "warning", str(error))
        return
    installation = python.inspect(backend)
    if installation.missing:
        command = python.format_install_command(installation.missing)
        yield Finding(name, "note", f"Not installed. To use it, run `{command}`.")
    elif installation.is_known_to_fail:
        yield Finding(name, "warning", python.describe_problem(installation) or "")
    else:
        yield Finding(name, "ok", installation.version or "installed")
        yield from (Finding(name, "warning", warning) for warning in installation.warnings)


def _check_gpus(machine: Machine, environ: Mapping[str, str]) -> Iterator[Finding]:
    if not machine.gpus:
        cause = "nvidia-smi and amd-smi find no GPU"
        if machine.gpu_variable in environ:
            cause = f"{machine.gpu_variable} lists no GPU"
        yield Finding("GPUs", "note", f"{cause}, so engines run on {len(machine.cores)} CPU cores.")
        return
    if machine.gpu_variable != CUDA_VARIABLE:
        yield Finding("GPUs", "ok", f"AMD GPUs {', '.join(machine.gpus)}")
        return
    fields = "--query-gpu=index,name,memory.free,memory.total,driver_version"
    query = ["nvidia-smi", fields, "--format=csv,noheader,nounits", "-i", ",".join(machine.gpus)]
    try:
        listed = subprocess.check_output(query, text=True, timeout=60, env=environ)
        rows = [line.split(", ") for line in listed.splitlines()]
        gpus = [(n, name, int(free), int(total), driver) for n, name, free, total, driver in rows]
    except (OSError, ValueError, subprocess.SubprocessError):
        unknown = f"nvidia-smi cannot describe GPU {', '.join(machine.gpus)}."
        yield Finding("GPUs", "warning", f"{unknown} Check CUDA_VISIBLE_DEVICES and the driver.")
        return
    for index, name, free, total, driver in gpus:
        detail = f"{name}, {free:,} of {total:,} MiB free, driver {driver}"
        if free < total / 2:
            fix = "Stop the program that uses it, or leave it out of CUDA_VISIBLE_DEVICES."
            yield Finding(f"GPU {index}", "warning", f"{detail}. {fix}")
        else:
            yield Finding(f"GPU {index}", "ok", detail)


def _check_open_files() -> Finding:
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= limit < _MIN_OPEN_FILES:
        return Finding(
            "open files",
            "warning",
            f"The limit is {limit}, and each client connection needs one. Raise the hard limit "
            "with `ulimit -Hn`, or with LimitNOFILE under systemd.",
        )
    return Finding("open files", "ok", f"up to {limit:,}")


def _check_shared_memory(machine: Machine) -> Iterator[Finding]:
    with suppress(OSError):
        free = shutil.disk_usage("/dev/shm").free
        if machine.gpus and free < _MIN_SHARED_MEMORY_BYTES:
            yield Finding(
                "/dev/shm",
                "warning",
                f"Only {format_size(free)} is free, and an engine's ranks need more to "
                "communicate. In Docker, pass --shm-size 8g or --ipc host.",
            )


def _check_kv_tiers(settings: ServerSettings) -> Iterator[Finding]:
    try:
        for message in check_tiers(settings.tiers) if settings.tiers else ():
            yield Finding("KV tiers", "warning", message.text)
    except DynError as error:
        yield Finding("KV tiers", "problem", str(error))


def _check_port(settings: ServerSettings) -> Finding:
    http = settings.http
    try:
        with listen(http):
            address = http.uds or f"{http.host}:{http.port}"
    except DynError as error:
        return Finding("port", "problem", str(error))
    return Finding("port", "ok", f"{address} is free")


async def _check_launch(
    context: LaunchContext, executor: Executor, pools: Sequence[PoolPlan]
) -> list[Finding]:
    """Run the launcher's own checks, which download a model's small files but no weights."""
    findings: list[Finding] = []
    try:
        for pool in pools:  # first, so that the model is checked even if its engine is missing
            if parse_hub_gguf(pool.settings.model):
                detail = (
                    f"The launch is not checked, because that would download all of "
                    f"{pool.settings.model}. To check a GGUF model, pass the path of its file."
                )
                return [*findings, Finding("model", "note", detail)]
            card = await ModelSource(pool.settings, context.processes).fetch_card(context.run_dir)
            location = card.gguf.path if card.gguf else card.model_dir
            findings.append(Finding("model", "ok", f"{card.name}, in {location}"))
    except DynError as error:
        return [*findings, Finding("model", "problem", str(error))]
    try:
        prepared = await Preflight(context, executor).check(pools)
        check_pools_fit(executor, {pool: pool.state.limits.low for pool in prepared})
    except DynError as error:
        return [*findings, Finding("launch", "problem", str(error))]
    names = dict.fromkeys(pool.backend.name for pool in pools)
    detail = " ".join(f"The {name} backend accepts these arguments." for name in names)
    return [*findings, Finding("launch", "ok", detail)]
