"""Replays a trace, and prints a comparison of routing policies or of numbers of workers."""

import math
import signal
import sys
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec

from dyn_cli.backends.batching.scheduler import SchedulerConfig
from dyn_cli.backends.sim.timing import SimTiming
from dyn_cli.commands.replay.autoscaled import AutoscaledSimulation, SimulatedAutoscaling
from dyn_cli.commands.replay.baseline import DYNAMO_PREFILL_WEIGHTS
from dyn_cli.commands.replay.rates import WorkerRates, resolve_rates
from dyn_cli.commands.replay.results import (
    PolicyResult,
    ReplayReport,
    format_table,
    save_chart,
    summarize_simulation,
)
from dyn_cli.commands.replay.simulation import ClusterSimulation, SimulatedCluster
from dyn_cli.commands.replay.sizing import format_sizing, save_sizing_chart, search_sizes
from dyn_cli.commands.replay.trace import RequestTrace, read_trace
from dyn_cli.commands.replay.transfers import SimulatedTransfers, TransferSimulation
from dyn_cli.commands.reporting import check_chart_path
from dyn_cli.config.limits import AutoscalingSettings
from dyn_cli.core.errors import ConfigError, LaunchError
from dyn_cli.core.scaling import WorkerRange
from dyn_cli.core.trace import MeasuredRates
from dyn_cli.launcher.console.plain import write_line
from dyn_cli.launcher.devices.machine import list_usable_cores
from dyn_cli.router.policy import POLICIES

_ALL_POLICIES = (*POLICIES, *DYNAMO_PREFILL_WEIGHTS)
_DEFAULT_POLICIES = [name for name in _ALL_POLICIES if name != "random"]
_DEFAULT_WORKERS = WorkerRange(8, 8)
_DEFAULT_TTFT_TARGET_S = 5


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplayOptions:
    """The command-line options of `dyn replay`, which `cli/replay.py` describes."""

    trace: Path
    trace_block_size: int
    limit: int | None
    speed: float
    policies: Sequence[str]
    workers: WorkerRange | None
    autoscaling: AutoscalingSettings
    transfers: SimulatedTransfers
    ttft_target_s: float | None
    target_share: float
    rates: MeasuredRates
    """The rates that the command line gives. The others come from the recording, or are defaults.
    """
    block_size: int | None
    max_model_len: int | None
    max_num_batched_tokens: int
    context_tokens_per_s: float
    chart: Path | None
    as_json: bool


@dataclass(frozen=True, slots=True)
class _Replay:
    """A trace and a kind of worker, which can be simulated with any policy and any size."""

    options: ReplayOptions
    trace: RequestTrace
    cluster: SimulatedCluster
    startup_s: float

    @property
    def ttft_target_s(self) -> float:
        return self.options.ttft_target_s or _DEFAULT_TTFT_TARGET_S

    def simulate(self, workers: WorkerRange, policy: str) -> PolicyResult:
        cluster, transfers = replace(self.cluster, workers=workers.low), self.options.transfers
        simulation: ClusterSimulation
        if transfers.is_needed:
            simulation = TransferSimulation(self.trace, cluster, policy, transfers)
        elif workers.is_fixed:
            simulation = ClusterSimulation(self.trace, cluster, policy)
        else:
            autoscaling = SimulatedAutoscaling(workers, self.options.autoscaling, self.startup_s)
            simulation = AutoscaledSimulation(self.trace, cluster, policy, autoscaling)
        stats = simulation.run(self.options.speed)
        return summarize_simulation(
            policy, stats, workers, transfers.prefill_workers, cluster.dp_size, self.ttft_target_s
        )


def run_replay(options: ReplayOptions) -> None:
    searches_sizes = options.ttft_target_s is not None and options.workers is None
    workers = options.workers or _DEFAULT_WORKERS
    autoscales = searches_sizes or not workers.is_fixed
    if autoscales and options.transfers.is_needed:
        raise ConfigError(
            "--host-tokens and --prefill-workers are simulated only with a fixed number of "
            "--workers."
        )
    policies = _parse_policies(
        options.policies, is_plain=not (autoscales or options.transfers.is_needed)
    )
    _check_options(options)
    if searches_sizes and len(policies) > 1:
        raise ConfigError(
            "The search for a size takes one --policy. Give --workers to compare more."
        )
    rates = resolve_rates(options.rates, options.trace)
    cluster = _build_cluster(options, rates)
    trace = read_trace(options.trace, options.trace_block_size, options.limit)
    if not any(request.fits_in(cluster.context_length) for request in trace.requests):
        raise ConfigError(
            f"Every request is longer than {cluster.context_length} tokens. Raise --max-model-len "
            "or --cache-tokens."
        )
    write_line(
        sys.stderr, f"Replaying {len(trace.requests):,} requests under {', '.join(policies)}."
    )
    replay = _Replay(options, trace, cluster, rates.startup_s)
    if searches_sizes:
        _compare_sizes(replay, policies[0])
    else:
        _compare_policies(replay, workers, policies)


def _check_options(options: ReplayOptions) -> None:
    if not 1e-6 <= options.speed < math.inf:
        raise ConfigError("--speed must be a number of 0.000001 or more.")
    if options.workers and not options.workers.low:
        raise ConfigError(
            f"dyn replay does not simulate unloading. Use --workers 1..{options.workers.high}."
        )
    if not options.transfers.pull_tokens_per_s > 0:
        raise ConfigError(
            "--pull-tokens-per-s must be above 0. To turn pulls off, use --no-kv-sharing."
        )
    if options.transfers.prefill_workers and not options.transfers.shares_kv:
        raise ConfigError("--prefill-workers hand their KV to others. Remove --no-kv-sharing.")
    if options.ttft_target_s == 0:
        raise ConfigError("--ttft-target-s must be above 0.")
    if options.chart:
        check_chart_path(options.chart)


def _compare_policies(replay: _Replay, workers: WorkerRange, policies: Sequence[str]) -> None:
    options, trace, cluster = replay.options, replay.trace, replay.cluster
    block_size = cluster.scheduler_config.block_size
    report = ReplayReport(
        requests=len(trace.requests),
        ranks=(workers.high + options.transfers.prefill_workers) * cluster.dp_size,
        ttft_target_s=replay.ttft_target_s,
        hit_rate_ceiling=trace.compute_hit_rate_ceiling(block_size, cluster.context_length),
        results=_map_in_processes(partial(replay.simulate, workers), policies),
    )
    table = format_table(report, shows_target=bool(options.ttft_target_s) or not workers.is_fixed)
    write_line(sys.stdout, msgspec.json.encode(report).decode() if options.as_json else table)
    if options.chart:
        save_chart(report, options.chart)


def _compare_sizes(replay: _Replay, policy: str) -> None:
    def simulate(workers: WorkerRange) -> PolicyResult:
        write_line(sys.stderr, f"Simulating --workers {workers}.")
        return replay.simulate(workers, policy)

    options = replay.options
    report = search_sizes(simulate, replay.ttft_target_s, options.target_share)
    text = msgspec.json.encode(report).decode() if options.as_json else format_sizing(report)
    write_line(sys.stdout, text)
    if options.chart:
        save_sizing_chart(report, options.chart)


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


def _parse_policies(arguments: Sequence[str], *, is_plain: bool) -> list[str]:
    """Return the distinct policies in the values of `--policy`, each of which may list several."""
    names = [name.strip() for argument in arguments for name in argument.split(",")]
    unknown = [name for name in names if name not in _ALL_POLICIES]
    if unknown:
        raise ConfigError(f"--policy: {unknown[0]!r} is not one of {', '.join(_ALL_POLICIES)}.")
    if not is_plain and not POLICIES.keys() >= set(names):
        raise ConfigError(
            "The dynamo policies are simulated only with a fixed number of --workers, and without "
            "--host-tokens or --prefill-workers."
        )
    return list(dict.fromkeys(names)) or (_DEFAULT_POLICIES if is_plain else ["kv"])


def _build_cluster(options: ReplayOptions, rates: WorkerRates) -> SimulatedCluster:
    block_size = options.block_size or options.trace_block_size
    num_blocks = rates.cache_tokens // block_size
    capacity = num_blocks * block_size
    required = options.max_model_len or block_size
    if capacity < required:
        raise ConfigError(
            f"--cache-tokens holds {capacity} tokens in whole blocks of {block_size}, but must "
            f"hold at least {required}. Raise it."
        )
    timing = (rates.step_ms, rates.prefill_tokens_per_s, options.context_tokens_per_s)
    if not all(map(math.isfinite, (*timing, rates.startup_s))):
        raise ConfigError(
            "--startup-s, --step-ms, --prefill-tokens-per-s and --context-tokens-per-s must be "
            "finite numbers."
        )
    return SimulatedCluster(
        workers=1,
        dp_size=rates.dp_size,
        scheduler_config=SchedulerConfig(
            block_size=block_size,
            num_blocks=num_blocks,
            max_num_seqs=rates.max_num_seqs,
            max_num_batched_tokens=options.max_num_batched_tokens,
        ),
        context_length=options.max_model_len or capacity,
        timing=SimTiming(*timing),
    )
