"""Replays a trace under each routing policy, and prints the comparison."""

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
from dyn_cli.commands.replay.baseline import DYNAMO_PREFILL_WEIGHTS
from dyn_cli.commands.replay.results import (
    PolicyResult,
    ReplayReport,
    format_table,
    save_chart,
    summarize_simulation,
)
from dyn_cli.commands.replay.simulation import ClusterSimulation, SimulatedCluster
from dyn_cli.commands.replay.trace import RequestTrace, read_trace
from dyn_cli.commands.reporting import check_chart_path
from dyn_cli.core.errors import ConfigError, LaunchError
from dyn_cli.launcher.console.plain import write_line
from dyn_cli.launcher.devices.machine import list_usable_cores
from dyn_cli.router.policy import POLICIES

_ALL_POLICIES = (*POLICIES, *DYNAMO_PREFILL_WEIGHTS)
_DEFAULT_POLICIES = [name for name in _ALL_POLICIES if name != "random"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplayOptions:
    """The command-line options of `dyn replay`, which `cli/replay.py` describes."""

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
    as_json: bool


def run_replay(options: ReplayOptions) -> None:
    policies = _parse_policies(options.policies)
    cluster = _build_cluster(options)
    if not 1e-6 <= options.speed < math.inf:
        raise ConfigError("--speed must be a number of 0.000001 or more.")
    if options.chart:
        check_chart_path(options.chart)
    trace = read_trace(options.trace, options.trace_block_size, options.limit)
    if not any(request.fits_in(cluster.context_length) for request in trace.requests):
        raise ConfigError(
            f"Every request is longer than {cluster.context_length} tokens. Raise --max-model-len "
            "or --cache-tokens."
        )

    write_line(
        sys.stderr, f"Replaying {len(trace.requests):,} requests under {', '.join(policies)}."
    )
    block_size = cluster.scheduler_config.block_size
    report = ReplayReport(
        requests=len(trace.requests),
        ranks=len(cluster.targets),
        hit_rate_ceiling=trace.compute_hit_rate_ceiling(block_size, cluster.context_length),
        results=_map_in_processes(partial(_simulate, trace, cluster, options.speed), policies),
    )
    text = msgspec.json.encode(report).decode() if options.as_json else format_table(report)
    write_line(sys.stdout, text)
    if options.chart:
        save_chart(report, options.chart)


def _map_in_processes(
    simulate: Callable[[str], PolicyResult], policies: Sequence[str]
) -> list[PolicyResult]:
    """Simulate the policies in parallel, with at most one process for each CPU core."""
    processes = min(len(policies), len(list_usable_cores()))
    # With the default handler, Ctrl-C ends each child process without a traceback.
    reset_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    try:
        with ProcessPoolExecutor(processes, initializer=reset_sigint) as pool:
            return list(pool.map(simulate, policies))
    except BrokenProcessPool as error:
        raise LaunchError(
            "A simulation process was killed, perhaps because it ran out of memory. Lower --limit "
            "or raise --block-size."
        ) from error


def _simulate(
    trace: RequestTrace, cluster: SimulatedCluster, speed: float, policy: str
) -> PolicyResult:
    stats = ClusterSimulation(cluster, policy).run(trace, speed)
    return summarize_simulation(policy, stats, len(cluster.targets))


def _parse_policies(arguments: Sequence[str]) -> list[str]:
    """Return the distinct policies in the values of `--policy`, each of which may list several."""
    names = [name.strip() for argument in arguments for name in argument.split(",")]
    unknown = [name for name in names if name not in _ALL_POLICIES]
    if unknown:
        raise ConfigError(f"--policy: {unknown[0]!r} is not one of {', '.join(_ALL_POLICIES)}.")
    return list(dict.fromkeys(names)) or _DEFAULT_POLICIES


def _build_cluster(options: ReplayOptions) -> SimulatedCluster:
    block_size = options.block_size or options.trace_block_size
    num_blocks = options.cache_tokens // block_size
    capacity = num_blocks * block_size
    required = options.max_model_len or block_size
    if capacity < required:
        raise ConfigError(
            f"--cache-tokens holds {capacity} tokens in whole blocks of {block_size}, but must "
            f"hold at least {required}. Raise it."
        )
    timing = (options.step_ms, options.prefill_tokens_per_s, options.context_tokens_per_s)
    if not all(map(math.isfinite, timing)):
        raise ConfigError(
            "--step-ms, --prefill-tokens-per-s and --context-tokens-per-s must be finite numbers."
        )
    return SimulatedCluster(
        workers=options.workers,
        dp_size=options.dp_size,
        scheduler_config=SchedulerConfig(
            block_size=block_size,
            num_blocks=num_blocks,
            max_num_seqs=options.max_num_seqs,
            max_num_batched_tokens=options.max_num_batched_tokens,
        ),
        context_length=options.max_model_len or capacity,
        timing=SimTiming(*timing),
    )
