"""The command line of `dyn replay`."""

from pathlib import Path
from typing import Annotated

import typer

from dyn_cli.cli.parameters import (
    ChartOption,
    JsonFlag,
    make_float_option,
    make_int_option,
    parse_parameter,
)


def replay(
    trace: Annotated[
        Path, typer.Argument(help="The trace to replay: JSON lines in Mooncake's format.")
    ],
    workers: Annotated[
        str | None,
        typer.Option(
            "--workers",
            "--dyn-workers",
            metavar="N",
            help="The number of simulated workers, or a range such as 1..8 to autoscale in. "
            "Default: 8.",
        ),
    ] = None,
    ttft_target_s: Annotated[
        float | None,
        make_float_option(
            "Report the share of first tokens that come within this time. Without --workers, "
            "search for the cheapest number and range of workers that reach --target-share.",
            "SECONDS",
        ),
    ] = None,
    target_share: Annotated[
        str,
        typer.Option(
            metavar="SHARE", help="The share of first tokens that must meet --ttft-target-s."
        ),
    ] = "0.95",
    startup_s: Annotated[
        float | None,
        make_float_option(
            "The time that a worker takes to start. Default: as recorded, or 60.", "SECONDS"
        ),
    ] = None,
    target_utilization: Annotated[
        str, typer.Option(metavar="SHARE", help="The --dyn-target-utilization to simulate.")
    ] = "0.7",
    scale_down_delay: Annotated[
        str, typer.Option(metavar="SECONDS", help="The --dyn-scale-down-delay to simulate.")
    ] = "120",
    dp_size: Annotated[
        int | None,
        make_int_option(
            "The number of data-parallel ranks per worker. Default: as recorded, or 1.",
            "--data-parallel-size",
        ),
    ] = None,
    cache_tokens: Annotated[
        int | None,
        make_int_option(
            "The size of each rank's KV cache, in tokens. Default: as recorded, or 1048576."
        ),
    ] = None,
    host_tokens: Annotated[
        int | None,
        make_int_option("The size of each rank's host tier, in tokens. Default: no host tier."),
    ] = None,
    kv_sharing: Annotated[
        bool, typer.Option(help="Let ranks pull prefixes from each other's host tiers.")
    ] = True,
    pull_tokens_per_s: Annotated[
        float,
        make_float_option(
            "The number of tokens whose KV one pull or handoff moves per second. The default is "
            "2.6 GB/s at 64 KiB for each token."
        ),
    ] = 40_000,
    prefill_workers: Annotated[
        int | None,
        make_int_option(
            "The number of prefill workers beside --workers, which then decode. Default: no split.",
            "--prefill-workers",
            "--dyn-prefill-workers",
        ),
    ] = None,
    min_split_tokens: Annotated[
        int, make_int_option("The --dyn-min-split-tokens to simulate.")
    ] = 512,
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
        int | None,
        make_int_option(
            "The maximum number of sequences in an engine step. Default: as recorded, or 1024."
        ),
    ] = None,
    max_num_batched_tokens: Annotated[
        int, make_int_option("The maximum number of tokens in an engine step.")
    ] = 8192,
    step_ms: Annotated[
        float | None,
        make_float_option(
            "The fixed time that each engine step takes, in milliseconds. Default: as "
            "recorded, or 10."
        ),
    ] = None,
    prefill_tokens_per_s: Annotated[
        float | None,
        make_float_option(
            "The number of prompt tokens that a rank prefills per second. With 0, prefill takes no "
            "time. Default: as recorded, or 20000."
        ),
    ] = None,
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
    """Size a deployment, or compare routing policies, by simulating a request trace.

    The simulation needs no model and no GPU.
    """
    from dyn_cli.commands.replay.command import ReplayOptions, run_replay
    from dyn_cli.commands.replay.transfers import SimulatedTransfers
    from dyn_cli.config.limits import AutoscalingSettings
    from dyn_cli.config.values import SecondsAtLeast, parse_share
    from dyn_cli.core.scaling import WorkerRange
    from dyn_cli.core.trace import MeasuredRates

    options = ReplayOptions(
        trace=trace,
        trace_block_size=trace_block_size,
        limit=limit,
        speed=speed,
        policies=policies or (),
        workers=None
        if workers is None
        else parse_parameter(WorkerRange.parse, workers, "--workers"),
        autoscaling=AutoscalingSettings(
            target_utilization=parse_parameter(
                parse_share, target_utilization, "--target-utilization"
            ),
            scale_down_delay_s=parse_parameter(
                SecondsAtLeast(1), scale_down_delay, "--scale-down-delay"
            ),
        ),
        transfers=SimulatedTransfers(
            host_tokens=host_tokens or 0,
            shares_kv=kv_sharing,
            pull_tokens_per_s=pull_tokens_per_s,
            prefill_workers=prefill_workers or 0,
            min_split_tokens=min_split_tokens,
        ),
        ttft_target_s=ttft_target_s,
        target_share=parse_parameter(parse_share, target_share, "--target-share"),
        rates=MeasuredRates(
            prefill_tokens_per_s=prefill_tokens_per_s,
            step_ms=step_ms,
            cache_tokens=cache_tokens,
            max_num_seqs=max_num_seqs,
            dp_size=dp_size,
            startup_s=startup_s,
        ),
        block_size=block_size,
        max_model_len=max_model_len,
        max_num_batched_tokens=max_num_batched_tokens,
        context_tokens_per_s=context_tokens_per_s,
        chart=chart,
        as_json=json,
    )
    run_replay(options)
