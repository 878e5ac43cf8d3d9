"""Runs a benchmark: validates the options, sends the load, and prints and checks the result."""

import math
import os
import secrets
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

import msgspec
import uvloop
from tqdm import tqdm

from dyn_cli.commands.bench.agent import AgentWorkload
from dyn_cli.commands.bench.client import StreamingClient
from dyn_cli.commands.bench.conversation import BenchConversation
from dyn_cli.commands.bench.load import LoadGenerator, schedule_poisson_arrivals
from dyn_cli.commands.bench.response import TimedResponse
from dyn_cli.commands.bench.results import BenchRecorder, format_table, save_chart
from dyn_cli.commands.bench.single_requests import SingleRequestWorkload
from dyn_cli.commands.bench.thresholds import NO_FAILURES, MetricThreshold
from dyn_cli.commands.bench.workloads import (
    COMMON_WORDS,
    SyntheticWorkload,
    TraceWorkload,
    Workload,
)
from dyn_cli.commands.manage.selector import ServerSelector
from dyn_cli.commands.manage.servers import find_address
from dyn_cli.commands.reporting import check_chart_path
from dyn_cli.config.sources import read_text_file
from dyn_cli.config.values import parse_json_object
from dyn_cli.core.errors import ConfigError, LaunchError
from dyn_cli.launcher.console.plain import write_line
from dyn_cli.process.tuning import raise_open_file_limit

_DEFAULT_CONCURRENCY = 8
_WARMUP_SEED = -1


@dataclass(frozen=True, slots=True, kw_only=True)
class BenchOptions:
    """The command-line options of `dyn bench`, which `cli/bench.py` describes."""

    server: ServerSelector
    model: str | None
    api_key: str | None
    concurrency: int | None
    requests_per_s: float | None
    workload: Workload
    text_file: Path | None
    use_completions: bool
    extra_json: str
    warmup_requests: int
    timeout_s: float
    seed: int | None
    conditions: Sequence[str]
    chart: Path | None
    as_json: bool


def run_bench(options: BenchOptions) -> bool:
    """Run the benchmark and print its result. Return whether every threshold was met."""
    _check_options(options)
    thresholds = [MetricThreshold.parse(text) for text in options.conditions]
    if not any(threshold.metric == "failed" for threshold in thresholds):
        thresholds.append(NO_FAILURES)
    fields = _parse_extra_fields(options.extra_json)
    # Each run needs a new seed, or the server would have all of its prompts cached from the last.
    seed = secrets.randbits(31) if options.seed is None else options.seed
    workload = options.workload
    conversations = workload.generate(_read_words(options.text_file), seed)
    address = find_address(options.server, options.api_key, os.environ)
    model = options.model or address.fetch_first_model()

    raise_open_file_limit()
    client = StreamingClient(address, options.timeout_s)
    run = _BenchRun(options, client, {"model": model} | fields, seed)
    with suppress(KeyboardInterrupt):  # Ctrl-C reports the requests that have finished
        uvloop.run(run.execute(conversations))
    result = run.recorder.summarize()
    unmet = list(filter(None, (threshold.find_violation(result) for threshold in thresholds)))
    if result.requests < workload.requests:
        unmet.append(
            f"the run was interrupted after {result.requests} of {workload.requests} requests"
        )

    if options.as_json:
        report = {"url": address.url, "model": model, "workload": workload.name, "seed": seed}
        report |= msgspec.to_builtins(result) | {"unmet": unmet}
        write_line(sys.stdout, msgspec.json.encode(report).decode())
    else:
        write_line(sys.stdout, format_table(result))
    for message in unmet:
        write_line(sys.stderr, f"dyn: requirement not met: {message}.")
    if options.chart:
        save_chart(run.recorder, f"{model}: {result.requests:,} requests", options.chart)
    return not unmet


class _BenchRun:
    """One run: the warm-up, and then the measured load."""

    def __init__(
        self, options: BenchOptions, client: StreamingClient, fields: dict[str, Any], seed: int
    ) -> None:
        self.recorder = BenchRecorder()
        self._options = options
        self._seed = seed
        self._warmup_load = LoadGenerator(
            client=client,
            fields=fields,
            on_response=_check_warmup_response,
            use_completions=options.use_completions,
            think_s=options.workload.think_ms / 1000,
            random=Random(seed),
        )

    async def execute(self, conversations: Iterable[BenchConversation]) -> None:
        with closing(self._warmup_load.client):
            await self._warm_up()
            await self._measure(conversations)

    async def _warm_up(self) -> None:
        warmup: Workload = SyntheticWorkload(
            name="warm-up", requests=self._options.warmup_requests, prompt_tokens=8, max_tokens=2
        )
        if isinstance(self._options.workload, SingleRequestWorkload):
            warmup = replace(self._options.workload, requests=self._options.warmup_requests)
        conversations = warmup.generate(COMMON_WORDS, _WARMUP_SEED)
        await self._warmup_load.run_closed_loop(conversations, concurrency=1)

    async def _measure(self, conversations: Iterable[BenchConversation]) -> None:
        options = self._options
        total = options.workload.requests
        # `disable=None` hides the progress bar unless standard error is a terminal.
        with tqdm(total=total, unit=" requests", leave=False, disable=None) as progress:
            self.recorder = BenchRecorder()  # restarts the clock, to leave out the warm-up

            def record(response: TimedResponse) -> None:
                self.recorder.record(response)
                progress.update()

            load = replace(self._warmup_load, on_response=record)
            if options.requests_per_s:
                await load.run_open_loop(
                    schedule_poisson_arrivals(conversations, options.requests_per_s, self._seed)
                )
            elif isinstance(options.workload, TraceWorkload) and not options.concurrency:
                await load.run_open_loop(conversations)
            else:
                concurrency = options.concurrency or _DEFAULT_CONCURRENCY
                await load.run_closed_loop(conversations, concurrency)


def _check_options(options: BenchOptions) -> None:
    if options.concurrency and options.requests_per_s is not None:
        raise ConfigError("--concurrency and --rate both set the load. Keep one.")
    if options.use_completions and isinstance(options.workload, AgentWorkload):
        raise ConfigError(
            "The agent workload needs chat completions for its tools. Remove --completions."
        )
    if options.use_completions and options.workload.name in (
        "image",
        "embed",
        "rerank",
        "transcribe",
    ):
        raise ConfigError(f"--completions has no meaning for the {options.workload.name} workload.")
    has_speed = isinstance(options.workload, TraceWorkload) and options.workload.speed is not None
    if has_speed and (options.concurrency or options.requests_per_s):
        raise ConfigError(
            "--speed scales the trace's own arrival times, which --concurrency and --rate replace. "
            "Keep one."
        )
    for flag, value in (("--rate", options.requests_per_s), ("--timeout", options.timeout_s)):
        if value is not None and not 0 < value < math.inf:
            raise ConfigError(f"{flag} must be a number above 0.")
    if options.chart:
        check_chart_path(options.chart)


def _parse_extra_fields(extra_json: str) -> dict[str, Any]:
    """Return the fields for every request. `ignore_eos` gives each response its full length."""
    try:
        return {"ignore_eos": True} | parse_json_object(extra_json)
    except ValueError as error:
        raise ConfigError(f"--extra {error}.") from None


def _read_words(text_file: Path | None) -> Sequence[str]:
    """Return the words from which prompts are built."""
    if text_file is None:
        return COMMON_WORDS
    words = read_text_file(str(text_file), "--text").split()
    if not words:
        raise ConfigError(f"--text: {text_file} has no words. Pass a file of plain text.")
    return words


def _check_warmup_response(response: TimedResponse) -> None:
    if not response.error:
        return
    message = f"A warm-up request failed: {response.error}"
    if "ignore_eos" in response.error:
        message += " To send requests without ignore_eos, pass --extra '{\"ignore_eos\": null}'."
    raise LaunchError(message)
