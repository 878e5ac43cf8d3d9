"""The command line of `dyn replay`."""

from pathlib import Path
from typing import Annotated

import typer

from dyn_cli.cli.parameters import ChartOption, JsonFlag, make_float_option, make_int_option


def replay(
    trace: Annotated[
        Path, typer.Argument(help="The trace to replay: JSON lines in Mooncake's format.")
    ],
    workers: Annotated[
        int, make_int_option("The number of simulated workers.", "--workers", "--dyn-workers")
    ] = 8,
    dp_size: Annotated[
        int,
        make_int_option("The number of data-parallel ranks per worker.", "--data-parallel-size"),
    ] = 1,
    cache_tokens: Annotated[
        int, make_int_option("The size of each rank's KV cache, in tokens.")
    ] = 2**20,
    speed: Annotated[
        float, make_float_option("Play the trace this many times as fast as it was recorded.")
    ] = 1,
    policies: Annotated[
        list[str] | None,
        typer.Option(
            "--policy",
            metavar="NAME",
            help="A routing policy to compare: kv, round-robin, least-loaded, random, dynamo or "
            "dynamo-tuned. Repeat the option or use commas for several. Default: all but random.",
        ),
    ] = None,
    limit: Annotated[
        int | None, make_int_option("Replay only this many requests from the start of the trace.")
    ] = None,
    trace_block_size: Annotated[
        int, make_int_option("The number of tokens that a trace's hash id stands for.")
    ] = 512,
    block_size: Annotated[
        int | None,
        make_int_option(
            "The number of tokens in a KV cache block of the simulated engine. Default: "
            "--trace-block-size."
        ),
    ] = None,
    max_model_len: Annotated[
        int | None,
        make_int_option(
            "The context length in tokens. Longer requests are rejected. Default: --cache-tokens."
        ),
    ] = None,
    max_num_seqs: Annotated[
        int, make_int_option("The maximum number of sequences in an engine step.")
    ] = 1024,
    max_num_batched_tokens: Annotated[
        int, make_int_option("The maximum number of tokens in an engine step.")
    ] = 8192,
    step_ms: Annotated[
        float, make_float_option("The fixed time that each engine step takes, in milliseconds.")
    ] = 10,
    prefill_tokens_per_s: Annotated[
        float,
        make_float_option(
            "The number of prompt tokens that a rank prefills per second. With 0, prefill takes no "
            "time."
        ),
    ] = 20_000,
    context_tokens_per_s: Annotated[
        float,
        make_float_option(
            "The number of context tokens that a rank attends to per second. With 0, attention "
            "takes no time."
        ),
    ] = 0,
    chart: ChartOption = None,
    json: JsonFlag = False,
) -> None:
    """Compare routing policies by simulating a request trace.

    The simulation needs no model and no GPU.
    """
    from dyn_cli.commands.replay.command import ReplayOptions, run_replay

    options = ReplayOptions(
        trace=trace,
        trace_block_size=trace_block_size,
        limit=limit,
        speed=speed,
        policies=policies or (),
        workers=workers,
        dp_size=dp_size,
        cache_tokens=cache_tokens,
        block_size=block_size,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        step_ms=step_ms,
        prefill_tokens_per_s=prefill_tokens_per_s,
        context_tokens_per_s=context_tokens_per_s,
        chart=chart,
        as_json=json,
    )
    run_replay(options)
