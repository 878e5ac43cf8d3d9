"""Streams from `sim` workers through faults. Each response must equal that of a run without any."""

import asyncio
import tempfile
from collections import Counter
from contextlib import closing
from itertools import count
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import msgspec
import uvloop

from benchmarks.chaos.faults import FaultInjector, LogReader
from dyn_cli.commands.bench.client import StreamingClient
from dyn_cli.commands.bench.workloads import COMMON_WORDS
from dyn_cli.commands.manage.address import ServerAddress
from dyn_cli.core.tasks import wait_all
from tests.support.models import model_dir
from tests.support.server import Server, is_running, wait_until
from tests.support.tiers import sum_tier_stat

CLIENTS = 64
REQUEST_TIMEOUT_S = 120
SERVER_FLAGS = (
    *("--backend", "sim", "--step-ms", 5, "--dyn-stall-timeout", 2, "--enable-log-outputs"),
    *("--dyn-crash-window", 0),  # no worker causes these faults, so dyn must not park any
)
# The caches are small, so that a prompt is split again when it is repeated.
SPLIT_FLAGS = ("--dyn-min-split-tokens", 32, "--num-blocks", 600, "--dyn-kv-host-size", "4MiB")


class StreamOutcome(NamedTuple):
    """The parts of a response that a fault must not change."""

    error: str | None
    text: str
    prompt_tokens: int
    output_tokens: int


def build_bodies(num_bodies: int, random: Random) -> list[bytes]:
    """Return random chat requests.

    Half of them have stop strings, and a scripted reply full of multi-byte characters. A worker
    holds back a partial character or the start of a stop string, which a migration must not lose.
    """

    def build_body() -> dict[str, object]:
        question = " ".join(random.choices(COMMON_WORDS, k=random.randint(1, 200)))
        script = "".join(random.choices(["雪", "🦊", " ST", "OP", " a", "é"], k=30))
        return {
            "messages": [{"role": "user", "content": question}],
            "max_tokens": random.randint(1, 80),
            "stream": True,
            "stream_options": {"include_usage": True},
            **random.choice([{}, {"stop": [" STOP", "ing s"], "dyn": {"sim": {"reply": script}}}]),
        }

    return [msgspec.json.encode(build_body()) for _ in range(num_bodies)]


async def send_all(
    server: Server, bodies: list[bytes], injector: FaultInjector | None = None, faults: int = 0
) -> list[tuple[int, StreamOutcome]]:
    """Send the requests, over and over until the faults have ended. Return each with its number."""
    outcomes, numbers = [], count()

    def inject_faults() -> None:
        while injector and injector.counts.total() < faults:
            injector.inject_next()

    async def run_client() -> None:
        for number in numbers:
            if number >= len(bodies) and injecting.done():
                return
            response = await http.post("/v1/chat/completions", bodies[number % len(bodies)])
            prompt_tokens = response.usage.prompt_tokens if response.usage else 0
            outcome = response.error, response.text, prompt_tokens, response.output_tokens
            outcomes.append((number % len(bodies), StreamOutcome(*outcome)))

    with closing(StreamingClient(ServerAddress(server.url), REQUEST_TIMEOUT_S)) as http:
        injecting = asyncio.ensure_future(asyncio.to_thread(inject_faults))
        await wait_all(injecting, *(run_client() for _ in range(CLIENTS)))
    return outcomes


def run_chaos(
    requests: int, faults: int, workers: int, seed: int, prefill_workers: int = 0
) -> dict[str, Any]:
    """Send the same requests without faults and with them, and return the report."""
    random = Random(seed)
    bodies = build_bodies(requests, random)
    with tempfile.TemporaryDirectory() as directory:
        log = LogReader(Path(directory))
        flags = (*SERVER_FLAGS, "--dyn-workers", workers)
        if prefill_workers:
            flags += ("--dyn-prefill-workers", prefill_workers, *SPLIT_FLAGS)
        with Server(model_dir(), *flags, prefix=log.prefix) as server:
            expected = dict(uvloop.run(send_all(server.ready(), bodies)))
            injector = FaultInjector(server, log, workers, random)
            actual = uvloop.run(send_all(server, bodies, injector, faults))
            wait_until(lambda: server.command("status").returncode == 0)
            server.wait_until_all_ready()
            server.wait_until_idle()
            wait_until(lambda: not sum_tier_stat(server, "host", "held_blocks"))
            status, processes = server.http.get("/dyn/status").json(), server.descendants()
            problems = {
                "failed requests": Counter(outcome.error for _, outcome in actual if outcome.error),
                "changed responses": sum(outcome != expected[n] for n, outcome in actual),
                "failed commands": injector.failed_commands,
                "tracebacks in the log": log.text.count(b"Traceback"),
                "requests still queued": status["queued"] + status["models"][0]["waiting"],
                # The frontend and each worker have one reaper.
                "extra processes": len(processes) - 2 * (1 + workers + prefill_workers),
                "exit status": server.stop(),
                "processes left": sum(map(is_running, processes)),
                "files left": [path.name for path in server.folder.iterdir() if path.name != "log"],
            }
    return {
        "streams": len(actual),
        "faults": injector.counts,
        "signals": injector.num_signals,
        "moves": status["models"][0]["moves"],
        "splits": status["models"][0]["splits"],
        "problems": problems,
    }
