"""Streams from sim workers while they are killed, frozen and drained, and compares every answer
with that of a run without faults.

    python -m scripts.chaos [--requests 10000] [--faults 50] [--workers 4] [--seed 0]
"""

import argparse
import asyncio
import os
import signal
import sys
from collections import Counter
from contextlib import closing, suppress
from random import Random

import msgspec
import uvloop

from dyn_cli.commands.bench.client import StreamingClient
from dyn_cli.commands.bench.workloads import COMMON_WORDS
from dyn_cli.commands.manage.address import ServerAddress
from dyn_cli.core.tasks import wait_all
from tests.support.models import model_dir
from tests.support.server import Server, is_running, wait_until

CLIENTS, REQUEST_TIMEOUT_S = 64, 120
SIGNALS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)
FLAGS = (
    *("--backend", "sim", "--step-ms", 5, "--dyn-stall-timeout", 2),
    *("--dyn-max-tries", 1000, "--dyn-crash-window", 0),  # these faults are nobody's doing
)
Outcome = tuple[str | None, str, int, int]


def bodies(count: int, random: Random) -> list[bytes]:
    def body() -> dict[str, object]:
        question = " ".join(random.choices(COMMON_WORDS, k=random.randint(1, 200)))
        script = "".join(random.choices(["雪", "🦊", " ST", "OP", " a", "é"], k=30))
        return {
            "messages": [{"role": "user", "content": question}],
            "max_tokens": random.randint(1, 80),
            "stream": True,
            "stream_options": {"include_usage": True},
            # Half characters and the beginnings of stop strings are held back when a worker goes.
            **random.choice([{}, {"stop": [" STOP", "ing s"], "dyn": {"sim": {"reply": script}}}]),
        }

    return [msgspec.json.encode(body()) for _ in range(count)]


async def play(
    server: Server, requests: list[bytes], faults: int, random: Random
) -> tuple[list[Outcome], Counter[str]]:
    outcomes: dict[int, Outcome] = {}
    sent: Counter[str] = Counter()
    fault_before = set(random.sample(range(len(requests)), faults))
    remaining, struck = iter(enumerate(requests)), set[int]()

    async def strike() -> None:
        """Only a worker of this tree, and each of its lives once."""
        while True:
            workers = await asyncio.to_thread(server.workers)
            if pids := [
                w["pid"] for w in workers if w["state"] == "ready" and w["pid"] not in struck
            ]:
                struck.add(pid := random.choice(pids))
                sent[(number := SIGNALS[sent.total() % len(SIGNALS)]).name] += 1
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
                return
            await asyncio.sleep(0.05)

    async def client() -> None:
        for number, body in remaining:
            if number in fault_before:
                await asyncio.wait_for(strike(), REQUEST_TIMEOUT_S)
            answer = await http.ask("/v1/chat/completions", body)
            prompt_tokens = answer.usage.prompt_tokens if answer.usage else 0
            outcomes[number] = answer.error, answer.text, prompt_tokens, answer.output_tokens

    with closing(StreamingClient(ServerAddress(server.url), REQUEST_TIMEOUT_S)) as http:
        await wait_all(*(client() for _ in range(CLIENTS)))
    return [outcomes[number] for number in range(len(requests))], sent


def chaos(requests: int, faults: int, workers: int, seed: int) -> dict[str, object]:
    """Everything under `problems` should be empty or 0."""
    random = Random(seed)
    asked = bodies(requests, random)
    with Server(model_dir(), *FLAGS, "--dyn-workers", workers) as server:
        expected, _ = uvloop.run(play(server.ready(), asked, 0, random))
        found, sent = uvloop.run(play(server, asked, faults, random))

        def has_healed() -> bool:
            now = server.workers()
            restarts = sum(worker["restarts"] for worker in now)
            return restarts >= faults and all(worker["state"] == "ready" for worker in now)

        wait_until(has_healed)
        server.wait_until_idle()
        status, processes = server.http.get("/dyn/status").json(), server.descendants()
        problems = {
            "failed": Counter(error for error, *_ in expected + found if error),
            "differing": sum(a != b for a, b in zip(expected, found, strict=True)),
            "unasked restarts": sum(worker["restarts"] for worker in status["workers"]) - faults,
            "still queued": status["queued"] + status["models"][0]["waiting"],
            "spare processes": len(processes) - 2 * (1 + workers),
            "exit status": server.stop(),
            "processes left": sum(map(is_running, processes)),
            "files left": [path.name for path in server.folder.iterdir() if path.name != "log"],
        }
    return {"faults": sent, "moves": status["models"][0]["moves"], "problems": problems}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"requests": 10_000, "faults": 50, "workers": 4, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    report = msgspec.to_builtins(chaos(**vars(parser.parse_args())))
    print(msgspec.json.format(msgspec.json.encode(report)).decode())
    sys.exit(any(report["problems"].values()))
