"""dyn's costs over those of NVIDIA Dynamo, each with two simulated workers, in alternating rounds.

    python -m scripts.benchmark_dynamo DYNAMO_PYTHON [--rounds 5]

Run it on idle cores, in a network namespace.
"""

import argparse
import statistics
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec
import uvloop

from benchmarks.support.loads import cost, words, write_prose
from benchmarks.support.servers import Commands, dyn, dynamo, serving
from dyn_cli.commands.bench.client import StreamingClient
from dyn_cli.commands.manage.address import ServerAddress
from dyn_cli.processing.tokenizer.fast import adapt_for_fastokens
from tests.support.models import copy_model, model_dir
from tests.support.server import HELLO

WORKERS = 2
STREAMS = "-c 64 -n 128 --prompt-tokens 22 --max-tokens 256"
PROMPTS = {
    "short request": "-c 16 -n 1000 --prompt-tokens 22",
    "unique 4k prompt": f"-c 4 -n 80 --prompt-tokens {words(4000)}",
    "4k conversation turn": (
        f"-c 4 -n 160 --prompt-tokens {words(3650)} --turns 10 --turn-tokens {words(64)}"
    ),
    "shared 4k system prompt": (
        f"-c 4 -n 80 --prefix-tokens {words(3900)} --prompt-tokens {words(100)}"
    ),
}
Figures = dict[str, float]


async def first_token_ms(url: str, *, fresh: bool) -> list[float]:
    body = msgspec.json.encode({"model": "m", "messages": HELLO, "max_tokens": 4, "stream": True})
    times = []
    with closing(StreamingClient(ServerAddress(url), 60)) as http:
        for _ in range(50):
            answer = await http.ask("/v1/chat/completions", body)
            times.append(1000 * (answer.token_times[0] - answer.sent_at))
            if fresh:
                http.close()
    return times


def paced(commands: Commands, common: str) -> Figures:
    with serving(commands) as running:
        cost(running, f"{common} -c 64 -n 64 --max-tokens 8")
        frontend, workers, result = cost(running, f"{common} {STREAMS}")
    return {
        "frontend per token, us": 1e6 * frontend / result["output_tokens"],
        "frontend and workers per token, us": 1e6 * (frontend + workers) / result["output_tokens"],
        "(the pace, ms)": result["inter_token_ms"]["mean"],
    }


def unpaced(commands: Commands, common: str) -> Figures:
    with serving(commands) as running:
        figures = {"launch to first answer, s": running.first_answer_s}
        cost(running, f"{common} -n 50 --max-tokens 1")
        for name, flags in PROMPTS.items():
            frontend, _, result = cost(running, f"{common} {flags} --max-tokens 1")
            figures[f"{name}, ms"] = 1000 * frontend / result["requests"]
        for name, fresh in (("fresh", True), ("kept-alive", False)):
            times = uvloop.run(first_token_ms(running.url, fresh=fresh))
            figures[f"first token, {name} connection, ms"] = statistics.median(times)
        return figures | {"frontend memory, MiB": running.frontends[0].memory_info().rss / 2**20}


def compare(rounds: list[dict[str, Figures]]) -> None:
    for name in rounds[0]["dyn"]:
        line = f"{name:42} dyn {statistics.median(r['dyn'][name] for r in rounds):7.2f}"
        for peer in (peer for peer in rounds[0] if peer != "dyn" and name in rounds[0][peer]):
            ratios = [r["dyn"][name] / r[peer][name] for r in rounds]
            line += f" | {peer} {statistics.median(r[peer][name] for r in rounds):7.2f}"
            line += f" {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line)


def main(python: str, rounds: int, folder: Path) -> None:
    model, rewritten, prose = model_dir(), copy_model(folder / "model"), write_prose(folder)
    # Dynamo's faster tokenizer does not take the file as it is either.
    (file := rewritten / "tokenizer.json").write_text(adapt_for_fastokens(file.read_bytes()))
    quick, slow = "--speedup-ratio 1000", "--speedup-ratio 0.5"
    runs = [
        ("dyn", paced, dyn(model, WORKERS, "--step-ms 14")),
        ("Dynamo", paced, dynamo(python, model, WORKERS, "", slow)),
        ("dyn", unpaced, dyn(model, WORKERS, "--step-ms 0")),
        ("Dynamo", unpaced, dynamo(python, model, WORKERS, "", quick)),
        ("fastokens", unpaced, dynamo(python, rewritten, WORKERS, "--tokenizer fastokens", quick)),
    ]
    results = []
    for seed in range(rounds):
        results.append({name: {} for name, _, _ in runs})
        for name, measure, commands in runs[:: -1 if seed % 2 else 1]:
            results[-1][name] |= measure(commands, f"--text {prose}")
    compare(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--rounds", type=int, default=5)
    with tempfile.TemporaryDirectory() as scratch:
        main(**vars(parser.parse_args()), folder=Path(scratch))
