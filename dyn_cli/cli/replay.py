"""The options of `dyn replay`."""

from pathlib import Path
from typing import Annotated, Any

import typer


def _count(summary: str, *names: str) -> Any:
    return typer.Option(*names, min=1, max=2**31 - 1, metavar="N", help=summary)


def _number(summary: str) -> Any:
    return typer.Option(min=0, metavar="X", help=summary)


def replay(
    trace: Annotated[Path, typer.Argument(help="JSON lines in Mooncake's format.")],
    workers: Annotated[int, _count("Workers.", "--workers", "--dyn-workers")] = 8,
    dp_size: Annotated[int, _count("Ranks per worker.", "--data-parallel-size")] = 1,
    cache_tokens: Annotated[int, _count("KV cache per rank.")] = 2**20,
    speed: Annotated[float, _number("Requests arrive this many times as fast.")] = 1,
    policies: Annotated[
        list[str] | None,
        typer.Option(
            "--policy",
            metavar="NAME",
            help="kv, round-robin, least-loaded, random, dynamo or dynamo-tuned; repeatable. "
            "Default: all but random.",
        ),
    ] = None,
    limit: Annotated[int | None, _count("Play only the first requests.")] = None,
    trace_block_size: Annotated[int, _count("Tokens per hash id.")] = 512,
    block_size: Annotated[int | None, _count("The engine's. Default: the trace's.")] = None,
    max_model_len: Annotated[
        int | None, _count("Longer ones are rejected. Default: the cache.")
    ] = None,
    max_num_seqs: Annotated[int, _count("Sequences per step.")] = 1024,
    max_num_batched_tokens: Annotated[int, _count("Tokens per step.")] = 8192,
    step_ms: Annotated[float, _number("The time of an empty step.")] = 10,
    prefill_tokens_per_s: Annotated[float, _number("Per rank. 0 is no time.")] = 20_000,
    context_tokens_per_s: Annotated[float, _number("Attended to per rank. 0 is no time.")] = 0,
    chart: Annotated[Path | None, typer.Option(help="Draw a chart: .svg, .png or .pdf.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Compare routing policies on a trace, with no GPU."""
    given = {**locals(), "policies": policies or ()}
    from dyn_cli.tools.replay import command

    command.replay(command.ReplayOptions(**given))
