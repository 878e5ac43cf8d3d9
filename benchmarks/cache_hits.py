"""Cache hits of dyn's router and of NVIDIA Dynamo's, live, on four simulated workers.

    python -m scripts.benchmark_routing MODEL_FOLDER [--dynamo-python PATH]

Dynamo's workers listen on every interface, so run this in a network namespace.
"""

import argparse
import asyncio
import json
import statistics
from collections import Counter
from random import Random
from typing import NamedTuple

import httpx

from benchmarks.support.servers import dyn, dynamo, serving

WORKERS, BLOCKS, TURNS, SYSTEM_TOKENS, TURN_TOKENS, THINK_S = 4, 2048, 6, 1000, 150, 0.7
WORDS = "the sea fox red ran old man sky day cat sun dog big new way far".split()  # noqa: SIM905


class Workload(NamedTuple):
    clients: int
    conversations: int
    system_prompts: int
    opening_tokens: int
    answer_tokens: int


WORKLOADS = {"A": Workload(32, 64, 8, 800, 48), "B": Workload(16, 32, 4, 4500, 32)}


async def play(url: str, workload: Workload, seed: int) -> tuple[float, float]:
    """The hit rate, and the busiest worker's share of requests (0 if the server does not say)."""
    random, counts, workers = Random(seed), Counter[str](), Counter[str]()

    def say(role: str, tokens: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(random.choices(WORDS, k=tokens))}

    # Answers in the history are made up too, so that every server gets the same prompts.
    systems = [say("system", SYSTEM_TOKENS) for _ in range(workload.system_prompts)]
    waiting = [
        [random.choice(systems), say("user", workload.opening_tokens)]
        + [
            m
            for _ in range(TURNS)
            for m in (say("assistant", workload.answer_tokens), say("user", TURN_TOKENS))
        ]
        for _ in range(workload.conversations)
    ]

    async def client(http: httpx.AsyncClient) -> None:
        while waiting:
            messages = waiting.pop()
            for turn in range(1, TURNS + 1):
                body = {
                    "model": "m",
                    "messages": messages[: 2 * turn],
                    "max_tokens": workload.answer_tokens,
                }
                response = (await http.post("/v1/chat/completions", json=body)).raise_for_status()
                usage = json.loads(response.content)["usage"]
                counts["prompt"] += usage["prompt_tokens"]
                counts["cached"] += (usage.get("prompt_tokens_details") or {}).get(
                    "cached_tokens"
                ) or 0
                workers.update(response.headers.get_list("x-dyn-worker"))
                await asyncio.sleep(THINK_S * random.uniform(0, 2))

    async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as http:
        await asyncio.gather(*(client(http) for _ in range(workload.clients)))
    busiest = max(workers.values(), default=0) * WORKERS / (workload.conversations * TURNS)
    return counts["cached"] / counts["prompt"], busiest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dynamo-python")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    systems = {"dyn": dyn(args.model, WORKERS, f"--num-blocks {BLOCKS}")}
    if python := args.dynamo_python:
        mocker = f"--speedup-ratio 1 --num-gpu-blocks-override {BLOCKS}"
        for name, scale in (("Dynamo, default", 1), ("Dynamo, tuned", 10)):
            frontend = f"--router-prefill-load-scale {scale}"
            systems[name] = dynamo(python, args.model, WORKERS, frontend, mocker)
    for name, workload in WORKLOADS.items():
        runs: dict[str, list[tuple[float, float]]] = {system: [] for system in systems}
        for seed in range(args.rounds):
            for system, commands in systems.items():
                with serving(commands) as running:
                    runs[system].append(asyncio.run(play(running.url, workload, seed)))
        for system, results in runs.items():
            hits, shares = zip(*results, strict=True)
            line = f"{name} {system:16} hits {statistics.median(hits):.1%}"
            line += f" ({min(hits):.1%} to {max(hits):.1%})"
            print(line + f"; busiest worker {max(shares):.2f} at most" * any(shares), flush=True)


if __name__ == "__main__":
    main()
