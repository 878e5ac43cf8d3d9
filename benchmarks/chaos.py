"""Stream from `sim` workers while they are killed, frozen and drained.

Every response must equal that of a run without faults. The report is JSON, in which everything
under `problems` should be empty or 0. Otherwise the exit status is 1.
"""

import asyncio
import os
import signal
from collections import Counter
from contextlib import closing, suppress
from random import Random
from typing import Any, NamedTuple

import msgspec
import uvloop

from benchmarks.support.console import build_parser
from dyn_cli.commands.bench.client import StreamingClient
from dyn_cli.commands.bench.workloads import COMMON_WORDS
from dyn_cli.commands.manage.address import ServerAddress
from dyn_cli.core.tasks import wait_all
from tests.support.models import model_dir
from tests.support.server import Server, is_running, wait_until

CLIENTS = 64
REQUEST_TIMEOUT_S = 120
FAULT_SIGNALS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)
SERVER_FLAGS = (
    *("--backend", "sim", "--step-ms", 5, "--dyn-stall-timeout", 2),
    # No request or worker causes these faults, so dyn must not give up on any.
    *("--dyn-max-tries", 1000, "--dyn-crash-window", 0),
)


class StreamOutcome(NamedTuple):
    """The parts of a response that a fault must not change."""

    error: str | None
    text: str
    prompt_tokens: int
    output_tokens: int


def build_bodies(count: int, random: Random) -> list[bytes]:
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

    return [msgspec.json.encode(build_body()) for _ in range(count)]


async def send_with_faults(
    server: Server, bodies: list[bytes], faults: int, random: Random
) -> tuple[list[StreamOutcome], Counter[str]]:
    """Send all requests. Return their outcomes, and how often each signal was sent to a worker."""
    outcomes: dict[int, StreamOutcome] = {}
    signals_sent: Counter[str] = Counter()
    signalled_pids: set[int] = set()
    fault_before = set(random.sample(range(len(bodies)), faults))
    remaining = iter(enumerate(bodies))

    async def inject_fault() -> None:
        """Signal one of this server's ready workers, but never the same process twice."""
        while True:
            workers = await asyncio.to_thread(server.workers)
            ready_pids = (worker["pid"] for worker in workers if worker["state"] == "ready")
            pids = [pid for pid in ready_pids if pid not in signalled_pids]
            if pids:
                break
            await asyncio.sleep(0.05)
        pid = random.choice(pids)
        fault = FAULT_SIGNALS[signals_sent.total() % len(FAULT_SIGNALS)]
        signalled_pids.add(pid)
        signals_sent[fault.name] += 1
        with suppress(ProcessLookupError):
            os.kill(pid, fault)

    async def run_client() -> None:
        for number, body in remaining:
            if number in fault_before:
                await asyncio.wait_for(inject_fault(), REQUEST_TIMEOUT_S)
            response = await http.post("/v1/chat/completions", body)
            prompt_tokens = response.usage.prompt_tokens if response.usage else 0
            outcomes[number] = StreamOutcome(
                response.error, response.text, prompt_tokens, response.output_tokens
            )

    with closing(StreamingClient(ServerAddress(server.url), REQUEST_TIMEOUT_S)) as http:
        await wait_all(*(run_client() for _ in range(CLIENTS)))
    return [outcomes[number] for number in range(len(bodies))], signals_sent


def run_chaos(requests: int, faults: int, workers: int, seed: int) -> dict[str, Any]:
    """Send the same requests without faults and with them, and return the report."""
    random = Random(seed)
    bodies = build_bodies(requests, random)
    with Server(model_dir(), *SERVER_FLAGS, "--dyn-workers", workers) as server:
        expected, _ = uvloop.run(send_with_faults(server.ready(), bodies, 0, random))
        actual, signals_sent = uvloop.run(send_with_faults(server, bodies, faults, random))

        def has_recovered() -> bool:
            statuses = server.workers()
            restarts = sum(worker["restarts"] for worker in statuses)
            return restarts >= faults and all(worker["state"] == "ready" for worker in statuses)

        wait_until(has_recovered)
        server.wait_until_idle()
        status, processes = server.http.get("/dyn/status").json(), server.descendants()
        restarts = sum(worker["restarts"] for worker in status["workers"])
        problems = {
            "failed requests": Counter(o.error for o in expected + actual if o.error),
            "changed responses": sum(a != b for a, b in zip(expected, actual, strict=True)),
            "restarts without a fault": restarts - faults,
            "requests still queued": status["queued"] + status["models"][0]["waiting"],
            # The frontend and each worker have one reaper.
            "extra processes": len(processes) - 2 * (1 + workers),
            "exit status": server.stop(),
            "processes left": sum(map(is_running, processes)),
            "files left": [path.name for path in server.folder.iterdir() if path.name != "log"],
        }
    return {"faults": signals_sent, "moves": status["models"][0]["moves"], "problems": problems}


def main(argv: list[str]) -> int:
    parser = build_parser("chaos", __doc__)
    for name, default, meaning in (
        ("requests", 10_000, "requests in each of the two runs"),
        ("faults", 50, "signals to send to workers during the second run"),
        ("workers", 4, "number of sim workers"),
        ("seed", 0, "seed for the requests and the faults"),
    ):
        parser.add_argument(
            f"--{name}", type=int, default=default, help=f"{meaning} (default: {default})"
        )
    report = run_chaos(**vars(parser.parse_args(argv)))
    print(msgspec.json.format(msgspec.json.encode(report)).decode())
    return 1 if any(report["problems"].values()) else 0
