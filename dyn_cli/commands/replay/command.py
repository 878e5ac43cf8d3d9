"""Replays a trace under each policy, and prints the comparison."""

import math
import signal
import sys
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from dyn_cli.backends.batching.scheduler import SchedulerConfig
from dyn_cli.backends.sim.timing import SimTiming
from dyn_cli.commands.charts import check_chart
from dyn_cli.commands.replay.baseline import SCALES
from dyn_cli.commands.replay.chart import draw_chart
from dyn_cli.commands.replay.results import Report, Result, as_table, summarize
from dyn_cli.commands.replay.simulation import SimulatedCluster, Simulation
from dyn_cli.commands.replay.trace import Trace, read_trace
from dyn_cli.core.errors import ConfigError, LaunchError
from dyn_cli.launcher.console.plain import write_line
from dyn_cli.launcher.devices.machine import list_usable_cores
from dyn_cli.router.policy import POLICIES

_KNOWN = (*POLICIES, *SCALES)
_USUAL = [name for name in _KNOWN if name != "random"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplayOptions:
    trace: Path
    trace_block_size: int
    limit: int | None
    speed: float
    policies: Sequence[str]
    workers: int
    dp_size: int
    cache_tokens: int
    block_size: int | None
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    step_ms: float
    prefill_tokens_per_s: float
    context_tokens_per_s: float
    chart: Path | None
    json: bool


def replay(options: ReplayOptions) -> None:
    policies, fleet = _policies(options.policies), _fleet(options)
    if not 1e-6 <= options.speed < math.inf:
        raise ConfigError("--speed must be a number of 0.000001 or more.")
    if options.chart:
        check_chart(options.chart)
    trace = read_trace(options.trace, options.trace_block_size, options.limit)
    if not any(arrival.fits(fleet.context_length) for arrival in trace.arrivals):
        raise ConfigError(
            f"Every request is longer than {fleet.context_length} tokens. Raise --max-model-len "
            "or --cache-tokens."
        )
    write_line(
        sys.stderr, f"Replaying {len(trace.arrivals):,} requests under {', '.join(policies)}."
    )
    results = _run_all(partial(_run, trace, fleet, options.speed), policies)
    report = Report(
        requests=len(trace.arrivals),
        ranks=len(fleet.targets),
        hit_rate_ceiling=trace.ceiling(fleet.limits.block_size, fleet.context_length),
        results=results,
    )
    write_line(
        sys.stdout, msgspec.json.encode(report).decode() if options.json else as_table(report)
    )
    if options.chart:
        draw_chart(report, options.chart)


def _run_all(run: Callable[[str], Result], policies: Sequence[str]) -> list[Result]:
    processes = min(len(policies), len(list_usable_cores()))
    quiet_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    try:
        with ProcessPoolExecutor(processes, initializer=quiet_ctrl_c) as pool:
            return list(pool.map(run, policies))
    except BrokenProcessPool as error:
        raise LaunchError(
            "A replay was killed, perhaps for lack of memory. Lower --limit or raise --block-size."
        ) from error


def _run(trace: Trace, fleet: SimulatedCluster, speed: float, policy: str) -> Result:
    return summarize(policy, Simulation(fleet, policy).play(trace, speed), len(fleet.targets))


def _policies(given: Sequence[str]) -> list[str]:
    names = [name.strip() for listed in given for name in listed.split(",")]
    if unknown := [name for name in names if name not in _KNOWN]:
        raise ConfigError(f"--policy: {unknown[0]!r} is not one of {', '.join(_KNOWN)}.")
    return list(dict.fromkeys(names)) or _USUAL


def _fleet(options: ReplayOptions) -> SimulatedCluster:
    block_size = options.block_size or options.trace_block_size
    blocks = options.cache_tokens // block_size
    if not blocks or (options.max_model_len or 0) > blocks * block_size:
        raise ConfigError(
            f"--cache-tokens holds {blocks * block_size} tokens in whole blocks of {block_size}, "
            f"and must hold {options.max_model_len or block_size}. Raise it."
        )
    rates = (options.step_ms, options.prefill_tokens_per_s, options.context_tokens_per_s)
    if not all(map(math.isfinite, rates)):
        raise ConfigError("--step-ms and the two rates must be finite numbers.")
    return SimulatedCluster(
        workers=options.workers,
        dp_size=options.dp_size,
        limits=SchedulerConfig(
            block_size=block_size,
            num_blocks=blocks,
            max_num_seqs=options.max_num_seqs,
            max_num_batched_tokens=options.max_num_batched_tokens,
        ),
        context_length=options.max_model_len or blocks * block_size,
        pace=SimTiming(*rates),
    )
