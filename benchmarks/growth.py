"""How the cost grows with streams, output and prompt, on sim. Run it on idle cores:

python -m scripts.benchmark_growth
"""

import tempfile
from pathlib import Path

from benchmarks.overhead import report
from benchmarks.support.loads import cost, words, write_prose
from benchmarks.support.servers import dyn, serving
from tests.support.models import model_dir

ROUNDS = 3


def compare(name: str, flags: str, small: str, large: str, unit: str) -> None:
    """CPU time for each token of `unit`, with the large load over that with the small."""

    def per_token(load: str) -> tuple[float, float]:
        frontend, workers, result = cost(running, load)
        return frontend / result[unit], workers / result[unit]

    with serving(dyn(model_dir(), 2, flags)) as running:
        per_token(small)
        rounds = [(per_token(small), per_token(large)) for _ in range(ROUNDS)]
    for n, who in enumerate(("frontend", "workers")):
        report(f"{name}: {who}", [big[n] / little[n] for little, big in rounds], "times")


if __name__ == "__main__":
    short, long = "--prompt-tokens 16 --max-tokens", "--max-model-len 140000 --num-blocks 20000"
    compare(
        "640 streams over 64",
        "--step-ms 40",
        f"-c 64 -n 64 {short} 64",
        f"-c 640 -n 640 {short} 64",
        "output_tokens",
    )
    compare(
        "8,192 tokens over 256",
        f"--step-ms 1 {long}",
        f"-c 16 -n 64 {short} 256",
        f"-c 16 -n 16 {short} 8192",
        "output_tokens",
    )
    with tempfile.TemporaryDirectory() as folder:
        prompts = f"--text {write_prose(Path(folder))} -c 2 --max-tokens 1 --prompt-tokens"
        small, large = f"{prompts} {words(4000)} -n 128", f"{prompts} {words(128_000)} -n 8"
        compare("128k prompt over 4k", f"--step-ms 0 {long}", small, large, "prompt_tokens")
