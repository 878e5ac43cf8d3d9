"""Runs the load, and prints and judges its result."""

import os
import secrets
import sys
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from random import Random

import msgspec
import uvloop
from tqdm import tqdm

from dyn_cli.commands.bench.answer import Answer
from dyn_cli.commands.bench.chart import draw_chart
from dyn_cli.commands.bench.client import StreamingClient
from dyn_cli.commands.bench.load import Load, at_rate
from dyn_cli.commands.bench.options import BenchOptions
from dyn_cli.commands.bench.results import Tally, as_table
from dyn_cli.commands.bench.thresholds import NO_FAILURES, Threshold
from dyn_cli.commands.bench.workloads import COMMON_WORDS, Conversation, Shape, made_up
from dyn_cli.commands.charts import check_chart
from dyn_cli.commands.manage.servers import find_address
from dyn_cli.core.errors import LaunchError
from dyn_cli.launcher.console.plain import write_line
from dyn_cli.process.tuning import raise_open_file_limit

_USUAL_CLIENTS = 8


def bench(options: BenchOptions) -> bool:
    """False if a threshold was not met."""
    options.check()
    thresholds = list(map(Threshold.parse, options.require))
    if not any(threshold.figure == "failed" for threshold in thresholds):
        thresholds.append(NO_FAILURES)
    if options.chart:
        check_chart(options.chart)
    # A new seed for each run, or the second would find all of its prompts cached.
    seed = secrets.randbits(31) if options.seed is None else options.seed
    fields = options.fields()
    total, conversations = options.conversations(seed)
    address = find_address(options.url, options.name, options.api_key, os.environ)
    model = options.model or address.first_model()

    raise_open_file_limit()
    run = _Run(options, StreamingClient(address, options.timeout), {"model": model} | fields, seed)
    with suppress(KeyboardInterrupt):
        uvloop.run(run.play(conversations, total))
    result = run.tally.result()
    breaches = list(filter(None, (threshold.breach(result) for threshold in thresholds)))
    if result.requests < total:
        breaches.append(f"it was interrupted after {result.requests} of {total} requests")

    about = {"url": address.url, "model": model, "workload": options.settings()["workload"]}
    report = about | {"seed": seed} | msgspec.to_builtins(result) | {"unmet": breaches}
    write_line(
        sys.stdout, msgspec.json.encode(report).decode() if options.json else as_table(result)
    )
    for breach in breaches:
        write_line(sys.stderr, f"dyn: not met: {breach}.")
    if options.chart:
        draw_chart(run.tally, f"{model}: {result.requests:,} requests", options.chart)
    return not breaches


class _Run:
    def __init__(
        self, options: BenchOptions, client: StreamingClient, fields: dict[str, object], seed: int
    ) -> None:
        self.tally = Tally()
        self._options = options
        self._seed = seed
        self._load = Load(
            client=client,
            fields=fields,
            record=_must_succeed,
            chat=not options.completions,
            think_s=options.given.get("think_ms", 0) / 1000,
            random=Random(seed),
        )

    async def play(self, conversations: Iterable[Conversation], total: int) -> None:
        options = self._options
        with closing(self._load.client):
            small = Shape(prompt_tokens=8, max_tokens=2)
            await self._load.with_clients(made_up(small, options.warmup, COMMON_WORDS, -1), 1)
            with tqdm(total=total, unit=" requests", leave=False, disable=None) as bar:
                self.tally = Tally()

                def record(answer: Answer) -> None:
                    self.tally.record(answer)
                    bar.update()

                load = replace(self._load, record=record)
                if options.rate:
                    await load.when_due(at_rate(conversations, options.rate, self._seed))
                elif options.concurrency or "trace" not in options.given:
                    await load.with_clients(conversations, options.concurrency or _USUAL_CLIENTS)
                else:
                    await load.when_due(conversations)


def _must_succeed(answer: Answer) -> None:
    if answer.error:
        hint = " To leave it out: --extra '{\"ignore_eos\": null}'"
        hint = hint if "ignore_eos" in answer.error else ""
        raise LaunchError(f"A warm-up request failed: {answer.error}{hint}")
