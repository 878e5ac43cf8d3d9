"""Cache hits of dyn's router and of NVIDIA Dynamo's, live, on four simulated workers.

    .venv/bin/python scripts/benchmark_routing.py MODEL_FOLDER [--dynamo-python PATH]

Dynamo's workers listen on every interface, so run this in a network namespace.
"""

import argparse
import asyncio
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import NamedTuple

import httpx

WORKERS, BLOCKS, TURNS, SYSTEM_TOKENS, TURN_TOKENS, THINK_S = 4, 2048, 6, 1000, 150, 0.7
WORDS = "the sea fox red ran old man sky day cat sun dog big new way far".split()  # noqa: SIM905


class Workload(NamedTuple):
    clients: int
    conversations: int
    system_prompts: int
    opening_tokens: int
    answer_tokens: int


WORKLOADS = {"A": Workload(32, 64, 8, 800, 48), "B": Workload(16, 32, 4, 4500, 32)}
Commands = Callable[[int], list[list[str]]]


def dyn(model: str, port: int) -> list[list[str]]:
    flags = f"--backend sim --dyn-workers {WORKERS} --num-blocks {BLOCKS} --port {port}"
    return [
        [
            sys.executable,
            "-m",
            "dyn_cli",
            "serve",
            model,
            *flags.split(),
            "--served-model-name",
            "m",
        ]
    ]


def dynamo(python: str, model: str, scale: int, port: int) -> list[list[str]]:
    frontend = f"--http-host 127.0.0.1 --http-port {port} --router-mode kv"
    frontend += f" --router-prefill-load-scale {scale}"
    mocker = f"--model-name m --block-size 16 --speedup-ratio 1 --num-gpu-blocks-override {BLOCKS}"
    run, local = [python, "-m"], ["--discovery-backend", "file"]
    worker = [*run, "dynamo.mocker", *local, "--model-path", model, *mocker.split()]
    return [[*run, "dynamo.frontend", *local, *frontend.split()], *[worker] * WORKERS]


@contextlib.contextmanager
def serving(commands: Commands) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    hosts = ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        env = (
            os.environ
            | {f"DYN_{name}_HOST": "127.0.0.1" for name in hosts}
            | {"DYN_FILE_KV": folder}
        )
        for command in commands(port):
            quiet = subprocess.DEVNULL
            process = stack.enter_context(
                subprocess.Popen(command, env=env, stdout=quiet, stderr=quiet)
            )
            stack.callback(process.kill)
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 120
        while not is_ready(url):
            if time.monotonic() > deadline:
                sys.exit(f"Did not start: {' '.join(commands(port)[0])}")
            time.sleep(0.2)
        time.sleep(3)  # Dynamo is ready with its first worker
        yield url


def is_ready(url: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return bool(httpx.get(f"{url}/v1/models", trust_env=False).json().get("data"))
    return False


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
    systems: dict[str, Commands] = {"dyn": partial(dyn, args.model)}
    if python := args.dynamo_python:
        systems["Dynamo, default"] = partial(dynamo, python, args.model, 1)
        systems["Dynamo, tuned"] = partial(dynamo, python, args.model, 10)
    for name, workload in WORKLOADS.items():
        runs: dict[str, list[tuple[float, float]]] = {system: [] for system in systems}
        for seed in range(args.rounds):
            for system, commands in systems.items():
                with serving(commands) as url:
                    runs[system].append(asyncio.run(play(url, workload, seed)))
        for system, results in runs.items():
            hits, shares = zip(*results, strict=True)
            line = f"{name} {system:16} hits {statistics.median(hits):.1%}"
            line += f" ({min(hits):.1%} to {max(hits):.1%})"
            print(line + f"; busiest worker {max(shares):.2f} at most" * any(shares), flush=True)


if __name__ == "__main__":
    main()
