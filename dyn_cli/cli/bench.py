"""The command line of `dyn bench`."""

from pathlib import Path
from typing import Annotated

import typer

from dyn_cli.cli.parameters import (
    ApiKeyOption,
    ChartOption,
    JsonFlag,
    ModelOption,
    PortOption,
    ServerNameOption,
    make_float_option,
    make_int_option,
    select_server,
)
from dyn_cli.core.errors import ConfigError


def _complete_workloads() -> list[str]:
    from dyn_cli.commands.bench.workloads import WORKLOAD_DEFAULTS

    return list(WORKLOAD_DEFAULTS)


# The workload's options default to None here, because the ones that are given select the workload.
def bench(
    url: Annotated[
        str | None,
        typer.Argument(
            help="The URL of any OpenAI-compatible server. If unset, dyn uses DYN_URL, or else "
            "your running server."
        ),
    ] = None,
    name: ServerNameOption = None,
    port: PortOption = None,
    url_option: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="The same as the URL argument.")
    ] = None,
    model: ModelOption = None,
    api_key: ApiKeyOption = None,
    concurrency: Annotated[
        int | None,
        make_int_option(
            "The number of clients. Each sends its next request when its last response has ended. "
            "Default: 8.",
            "--concurrency",
            "-c",
        ),
    ] = None,
    rate: Annotated[
        float | None,
        make_float_option(
            "Send this many requests per second on average, at random (Poisson) times, instead of "
            "keeping a fixed --concurrency."
        ),
    ] = None,
    requests: Annotated[
        int | None,
        make_int_option(
            "The number of requests to send. Default: 100, 328 for agent, or the whole trace.",
            "--requests",
            "-n",
        ),
    ] = None,
    workload: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            autocompletion=_complete_workloads,
            help="The kind of prompts: synthetic, shared-prefix, multi-turn, agent, trace, image, "
            "embed, rerank or transcribe. If unset, the other options decide.",
        ),
    ] = None,
    prompt_tokens: Annotated[
        int | None,
        make_int_option(
            "The length in tokens of a conversation's first message, or of the tool results in an "
            "agent's first request. Default: 256, or 20000 for agent."
        ),
    ] = None,
    max_tokens: Annotated[
        int | None, make_int_option("The length in tokens of each response. Default: 128.")
    ] = None,
    prefix_tokens: Annotated[
        int | None,
        make_int_option(
            "The length in tokens of the system prompt that requests share. Default: 1024 for "
            "shared-prefix, 0 for multi-turn, 2000 for agent.",
            minimum=0,
        ),
    ] = None,
    prefix_groups: Annotated[
        int | None, make_int_option("The number of different shared system prompts. Default: 1.")
    ] = None,
    turns: Annotated[
        int | None,
        make_int_option(
            "The number of requests in each conversation. Default: 4, or 41 for agent."
        ),
    ] = None,
    turn_tokens: Annotated[
        int | None,
        make_int_option(
            "The length in tokens of each follow-up message or tool result. Default: 64, or 640 "
            "for agent."
        ),
    ] = None,
    think_ms: Annotated[
        int | None,
        make_int_option(
            "The mean pause in milliseconds before each follow-up message. Default: 0.", minimum=0
        ),
    ] = None,
    trace: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Send the requests of this trace: JSON lines in Mooncake's format."
        ),
    ] = None,
    trace_block_size: Annotated[
        int | None,
        make_int_option("The number of tokens that a trace's hash id stands for. Default: 512."),
    ] = None,
    image_size: Annotated[
        int | None,
        make_int_option("The width and height in pixels of each request's image. Default: 512."),
    ] = None,
    batch_size: Annotated[
        int | None,
        make_int_option("The number of texts that each request embeds or reranks. Default: 16."),
    ] = None,
    audio_seconds: Annotated[
        int | None,
        make_int_option("The length in seconds of each recording to transcribe. Default: 10."),
    ] = None,
    speed: Annotated[
        float | None,
        make_float_option("Play the trace this many times as fast as it was recorded. Default: 1."),
    ] = None,
    text: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Build prompts from this text file. Prompt lengths then count words, not tokens.",
        ),
    ] = None,
    completions: Annotated[
        bool,
        typer.Option(
            "--completions",
            help="Send requests to /v1/completions, for a model without a chat template.",
        ),
    ] = False,
    extra: Annotated[
        str,
        typer.Option(
            metavar="JSON", help="Add these fields to every request. A null value removes a field."
        ),
    ] = "{}",
    warmup: Annotated[
        int,
        make_int_option(
            "The number of small requests to send before measuring. They must succeed.", minimum=0
        ),
    ] = 1,
    timeout: Annotated[
        float,
        make_float_option("Fail a request that takes longer than this many seconds.", "SECONDS"),
    ] = 600,
    seed: Annotated[
        int | None,
        make_int_option(
            "The random seed for the prompts. If unset, each run has new prompts.", minimum=0
        ),
    ] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CONDITION",
            help="Exit with status 1 unless this condition holds, such as "
            "'first_token_ms.p99<200'. Repeat the option for more conditions.",
        ),
    ] = None,
    chart: ChartOption = None,
    json: JsonFlag = False,
) -> None:
    """Measure a server's latency and throughput."""
    from dyn_cli.commands.bench.command import BenchOptions, run_bench
    from dyn_cli.commands.bench.workloads import select_workload

    if url and url_option:
        raise ConfigError("The URL argument and --url both choose the server. Keep one.")
    options = BenchOptions(
        server=select_server(name, port, url or url_option),
        model=model,
        api_key=api_key,
        concurrency=concurrency,
        requests_per_s=rate,
        workload=select_workload(
            workload,
            requests=requests,
            prompt_tokens=prompt_tokens,
            max_tokens=max_tokens,
            prefix_tokens=prefix_tokens,
            prefix_groups=prefix_groups,
            turns=turns,
            turn_tokens=turn_tokens,
            think_ms=think_ms,
            trace=trace,
            trace_block_size=trace_block_size,
            speed=speed,
            image_size=image_size,
            batch_size=batch_size,
            audio_seconds=audio_seconds,
        ),
        text_file=text,
        use_completions=completions,
        extra_json=extra,
        warmup_requests=warmup,
        timeout_s=timeout,
        seed=seed,
        conditions=require or (),
        chart=chart,
        as_json=json,
    )
    raise typer.Exit(0 if run_bench(options) else 1)
