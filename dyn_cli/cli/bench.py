"""The options of `dyn bench`."""

from pathlib import Path
from typing import Annotated

import typer

from dyn_cli.cli.parameters import ApiKey, Chart, Json, ModelName, TreeName, count, number


def _workloads() -> list[str]:
    from dyn_cli.commands.bench.options import WORKLOADS

    return list(WORKLOADS)


def bench(
    url: Annotated[
        str | None,
        typer.Argument(
            help="Any OpenAI-compatible server. Default: DYN_URL, or your running tree."
        ),
    ] = None,
    name: TreeName = None,
    model: ModelName = None,
    api_key: ApiKey = None,
    concurrency: Annotated[
        int | None, count("Clients that each wait for their answer: 8.", "--concurrency", "-c")
    ] = None,
    rate: Annotated[float | None, number("Or: requests per second, at random times.")] = None,
    requests: Annotated[int | None, count("100, or the whole trace.", "--requests", "-n")] = None,
    workload: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            autocompletion=_workloads,
            help="synthetic, shared-prefix, multi-turn or trace. Default: what the options imply.",
        ),
    ] = None,
    prompt_tokens: Annotated[int | None, count("Of the first question: 256.")] = None,
    max_tokens: Annotated[int | None, count("Of each answer: 128.")] = None,
    prefix_tokens: Annotated[int | None, count("Of a shared system prompt: 1024.", least=0)] = None,
    prefix_groups: Annotated[int | None, count("Different system prompts: 1.")] = None,
    turns: Annotated[int | None, count("Requests in a conversation: 4.")] = None,
    turn_tokens: Annotated[int | None, count("Of each later question: 64.")] = None,
    think_ms: Annotated[int | None, count("The mean pause before it: 0.", least=0)] = None,
    trace: Annotated[Path | None, typer.Option(help="JSON lines in Mooncake's format.")] = None,
    trace_block_size: Annotated[int | None, count("Tokens per hash id: 512.")] = None,
    speed: Annotated[float | None, number("Play the trace this many times as fast.")] = None,
    text: Annotated[
        Path | None, typer.Option(help="Cut prompts from this text. Lengths are then in words.")
    ] = None,
    completions: Annotated[
        bool, typer.Option("--completions", help="Use /v1/completions, for a base model.")
    ] = False,
    extra: Annotated[
        str, typer.Option(metavar="JSON", help="Fields for every request; null removes one.")
    ] = "{}",
    warmup: Annotated[int, count("Small requests first, which must succeed.", least=0)] = 1,
    timeout: Annotated[float, number("Seconds for each request.")] = 600,
    seed: Annotated[int | None, count("Repeats a run's prompts.", least=0)] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CONDITION",
            help="Exit with 1 unless it holds, as in 'first_token_ms.p99<200'; repeatable.",
        ),
    ] = None,
    chart: Chart = None,
    json: Json = False,
) -> None:
    """Measure a server's latency and throughput."""
    typed = {**locals(), "require": require or ()}
    from dyn_cli.commands.bench import command, options

    shaping = {key: typed.pop(key) for key in set().union(*options.WORKLOADS.values())}
    given = {key: value for key, value in shaping.items() if value is not None}
    raise typer.Exit(0 if command.bench(options.BenchOptions(**typed, given=given)) else 1)
