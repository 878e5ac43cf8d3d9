"""The options of `dyn replay`."""

from pathlib import Path
from typing import Annotated

import typer

from dyn_cli.cli.parameters import Chart, Json, count, number


def replay(
    trace: Annotated[Path, typer.Argument(help="JSON lines in Mooncake's format.")],
    workers: Annotated[int, count("Workers.", "--workers", "--dyn-workers")] = 8,
    dp_size: Annotated[int, count("Ranks per worker.", "--data-parallel-size")] = 1,
    cache_tokens: Annotated[int, count("KV cache per rank.")] = 2**20,
    speed: Annotated[float, number("Requests arrive this many times as fast.")] = 1,
    policies: Annotated[
        list[str] | None,
        typer.Option(
            "--policy",
            metavar="NAME",
            help="kv, round-robin, least-loaded, random, dynamo or dynamo-tuned; repeatable. "
            "Default: all but random.",
        ),
    ] = None,
    limit: Annotated[int | None, count("Play only the first requests.")] = None,
    trace_block_size: Annotated[int, count("Tokens per hash id.")] = 512,
    block_size: Annotated[int | None, count("The engine's. Default: the trace's.")] = None,
    max_model_len: Annotated[
        int | None, count("Longer ones are rejected. Default: the cache.")
    ] = None,
    max_num_seqs: Annotated[int, count("Sequences per step.")] = 1024,
    max_num_batched_tokens: Annotated[int, count("Tokens per step.")] = 8192,
    step_ms: Annotated[float, number("The time of an empty step.")] = 10,
    prefill_tokens_per_s: Annotated[float, number("Per rank. 0 is no time.")] = 20_000,
    context_tokens_per_s: Annotated[float, number("Attended to per rank. 0 is no time.")] = 0,
    chart: Chart = None,
    json: Json = False,
) -> None:
    """Compare routing policies on a trace, with no GPU."""
    given = {**locals(), "policies": policies or ()}
    from dyn_cli.commands.replay import command

    command.replay(command.ReplayOptions(**given))
