"""Measure how CPU time per token grows with the number of streams, the output and the prompt.

Each figure is the CPU time per token under a large load, divided by that under a small one, on
`sim` workers. A ratio of 1 or less means that the total cost grows linearly at most.
"""

import tempfile
from pathlib import Path

from benchmarks.support.console import build_parser, print_median
from benchmarks.support.loads import estimate_words, measure_cpu, write_prose
from benchmarks.support.servers import build_dyn_commands, run_system
from tests.support.models import model_dir

ROUNDS = 3
LONG_CONTEXT = "--max-model-len 140000 --num-blocks 20000"


def compare_loads(label: str, server_flags: str, small: str, large: str, token_count: str) -> None:
    """Print the ratios for two sets of `dyn bench` flags. `token_count` is a key of its report."""

    def measure_per_token(load: str) -> dict[str, float]:
        frontend_s, workers_s, report = measure_cpu(system, load)
        tokens = report[token_count]
        return {"frontend": frontend_s / tokens, "worker": workers_s / tokens}

    with run_system(build_dyn_commands(model_dir(), 2, server_flags)) as system:
        measure_per_token(small)  # a warm-up
        rounds = [(measure_per_token(small), measure_per_token(large)) for _ in range(ROUNDS)]
    for process in ("frontend", "worker"):
        ratios = [large_s[process] / small_s[process] for small_s, large_s in rounds]
        print_median(f"{process} CPU per token, {label}", ratios, "times")


def main(argv: list[str]) -> None:
    build_parser("growth", __doc__).parse_args(argv)
    compare_loads(
        "640 streams / 64",
        server_flags="--step-ms 40",
        small="-c 64 -n 64 --prompt-tokens 16 --max-tokens 64",
        large="-c 640 -n 640 --prompt-tokens 16 --max-tokens 64",
        token_count="output_tokens",
    )
    compare_loads(
        "8,192 output tokens / 256",
        server_flags=f"--step-ms 1 {LONG_CONTEXT}",
        small="-c 16 -n 64 --prompt-tokens 16 --max-tokens 256",
        large="-c 16 -n 16 --prompt-tokens 16 --max-tokens 8192",
        token_count="output_tokens",
    )
    with tempfile.TemporaryDirectory() as scratch_dir:
        prefill_only = f"--text {write_prose(Path(scratch_dir))} -c 2 --max-tokens 1"
        compare_loads(
            "128k prompt tokens / 4k",
            server_flags=f"--step-ms 0 {LONG_CONTEXT}",
            small=f"{prefill_only} --prompt-tokens {estimate_words(4000)} -n 128",
            large=f"{prefill_only} --prompt-tokens {estimate_words(128_000)} -n 8",
            token_count="prompt_tokens",
        )
