"""`dyn doctor`: what would get in the way of serving, each with its fix."""

import asyncio
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Literal

import msgspec

from dyn_cli.backends.registry import backend_names, load_backend
from dyn_cli.config.resolution import resolve_settings
from dyn_cli.config.settings import ServerSettings
from dyn_cli.core.errors import DynError
from dyn_cli.core.sizes import format_size
from dyn_cli.kvcache.offload.host_memory import read_available_memory
from dyn_cli.launcher.admin.run_dir import open_run_dir
from dyn_cli.launcher.console.plain import SilentConsole, write_line
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.devices.allocator import DeviceAllocator
from dyn_cli.launcher.devices.machine import CUDA_VARIABLE, Machine, inspect_machine
from dyn_cli.launcher.listener import listen
from dyn_cli.launcher.models.source import ModelSource
from dyn_cli.launcher.planning.interpreter import Interpreter
from dyn_cli.launcher.planning.kv_offload import check_tiers
from dyn_cli.launcher.planning.pools import PoolPlan, plan_pools
from dyn_cli.launcher.planning.preflight import Preflight
from dyn_cli.launcher.process_manager import open_process_manager

_ENOUGH_FILES = 8192
_ENOUGH_SHARED_BYTES = 2**30


class Finding(msgspec.Struct, frozen=True):
    check: str
    result: Literal["ok", "note", "warning", "problem"]
    detail: str


def doctor(args: Sequence[str], environ: Mapping[str, str]) -> bool:
    """For the tree that `dyn serve` would start with these arguments. False if it could not."""
    settings, machine = resolve_settings(args, environ), inspect_machine(environ)
    findings = []
    for finding in _examine(settings, machine, environ):
        findings.append(finding)
        if not settings.json:
            write_line(sys.stdout, f"{finding.result:9}{finding.check:14}{finding.detail}")
    is_well = all(finding.result != "problem" for finding in findings)
    if settings.json:
        write_line(sys.stdout, msgspec.json.encode({"ok": is_well, "checks": findings}).decode())
    return is_well


def _examine(
    settings: ServerSettings, machine: Machine, environ: Mapping[str, str]
) -> Iterator[Finding]:
    try:
        pools = plan_pools(settings, machine, environ)
    except DynError as error:
        yield Finding("settings", "problem", str(error))
        return
    yield from _engines(pools)
    yield from _gpus(machine, environ)
    yield from _limits(settings, machine)
    yield from _port(settings)
    yield from _launch(settings, pools, machine, environ)


def _engines(pools: Sequence[PoolPlan]) -> Iterator[Finding]:
    """One that is missing is a problem only if it is to be used, which `_launch` finds."""
    for given in dict.fromkeys(pool.settings.python for pool in pools):
        try:
            python = Interpreter.find(given)
            yield Finding("interpreter", "ok", python.path)
            for name in backend_names():
                yield from _engine(name, python)
        except DynError as error:
            yield Finding("interpreter", "problem", str(error))


def _engine(name: str, python: Interpreter) -> Iterator[Finding]:
    try:
        backend = load_backend(name)
    except DynError as error:
        yield Finding(name, "warning", str(error))
        return
    if (found := python.inspect(backend)).missing:
        yield Finding(name, "note", f"Not installed. `{python.install_command(found.missing)}`")
    elif found.is_known_to_fail:
        yield Finding(name, "warning", python.problem_with(found) or "")
    else:
        yield Finding(name, "ok", found.version or "installed")
        yield from (Finding(name, "warning", warning) for warning in found.warnings)


def _gpus(machine: Machine, environ: Mapping[str, str]) -> Iterator[Finding]:
    if not machine.gpus:
        cause = "nvidia-smi and amd-smi list none"
        if machine.gpu_variable in environ:
            cause = f"{machine.gpu_variable} names none"
        yield Finding("GPUs", "note", f"{cause}, so engines run on {len(machine.cores)} cores.")
        return
    if machine.gpu_variable != CUDA_VARIABLE:
        yield Finding("GPUs", "ok", f"AMD GPUs {', '.join(machine.gpus)}")
        return
    fields = "--query-gpu=index,name,memory.free,memory.total,driver_version"
    query = ["nvidia-smi", fields, "--format=csv,noheader,nounits", "-i", ",".join(machine.gpus)]
    try:
        listed = subprocess.check_output(query, text=True, timeout=60, env=environ)
        rows = [line.split(", ") for line in listed.splitlines()]
        found = [(n, name, int(free), int(total), driver) for n, name, free, total, driver in rows]
    except (OSError, ValueError, subprocess.SubprocessError):
        unknown = f"nvidia-smi cannot describe {', '.join(machine.gpus)}."
        yield Finding("GPUs", "warning", f"{unknown} Check CUDA_VISIBLE_DEVICES and the driver.")
        return
    for number, name, free, total, driver in found:
        detail = f"{name}, {free:,} of {total:,} MiB free, driver {driver}"
        if free < total / 2:
            yield Finding(f"GPU {number}", "warning", f"{detail}. Stop what uses it, or hide it.")
        else:
            yield Finding(f"GPU {number}", "ok", detail)


def _limits(settings: ServerSettings, machine: Machine) -> Iterator[Finding]:
    yield Finding("memory", "ok", f"{format_size(read_available_memory())} available")
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= files < _ENOUGH_FILES:
        fix = "Each client needs one. Raise the hard limit: `ulimit -Hn`, or LimitNOFILE."
        yield Finding("open files", "warning", f"At most {files}. {fix}")
    else:
        yield Finding("open files", "ok", f"up to {files:,}")
    with suppress(OSError):
        if (shared := shutil.disk_usage("/dev/shm").free) < _ENOUGH_SHARED_BYTES and machine.gpus:
            fix = "An engine's ranks need more. In Docker, pass --shm-size 8g or --ipc host."
            yield Finding("/dev/shm", "warning", f"Only {format_size(shared)} is free. {fix}")
    try:
        notices = list(check_tiers(settings.tiers)) if settings.tiers else []
        yield from (Finding("KV tiers", "warning", notice) for notice in notices)
    except DynError as error:
        yield Finding("KV tiers", "problem", str(error))


def _port(settings: ServerSettings) -> Iterator[Finding]:
    try:
        with listen(http := settings.http):
            address = http.uds or f"{http.host}:{http.port}"
        yield Finding("port", "ok", f"{address} is free")
    except DynError as error:
        yield Finding("port", "problem", str(error))


def _launch(
    settings: ServerSettings,
    pools: Sequence[PoolPlan],
    machine: Machine,
    environ: Mapping[str, str],
) -> Iterator[Finding]:
    """The launcher's own checks, which fetch a model's small files and no weights."""

    async def nobody(_: object) -> None:
        pass

    async def findings() -> list[Finding]:
        found, console = [], SilentConsole()
        with open_run_dir(None) as files:
            around = LaunchContext(files=files, console=console, machine=machine, environ=environ)
            async with open_process_manager(files, console, environ) as children:
                try:
                    for pool in pools:  # whether or not its engine is there
                        card = await ModelSource(pool.settings, children).card()
                        found.append(Finding("model", "ok", f"{card.name}, in {card.model_dir}"))
                    prepared = await Preflight(settings, children, around).check(pools, nobody)
                    demand = {each.gpus: each.pool.settings.workers for each in prepared}
                    DeviceAllocator(machine, environ).check(demand)
                except DynError as error:
                    check = "model" if len(found) < len(pools) else "launch"
                    return [*found, Finding(check, "problem", str(error))]
        engines = ", ".join(dict.fromkeys(pool.backend.name for pool in pools))
        return [*found, Finding("launch", "ok", f"{engines} takes these arguments")]

    yield from asyncio.run(findings())
