"""What failures, crowds and huge prompts cost, on sim. Run it on idle cores:

python -m scripts.benchmark_failures [pause] [crowd] [memory] [huge]
"""

import asyncio
import sys
import time
from collections.abc import Callable
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import msgspec
import psutil
import uvloop

from benchmarks.overhead import ROUNDS, report
from benchmarks.support.loads import bench
from dyn_cli.commands.bench.client import StreamingClient
from dyn_cli.commands.manage.address import ServerAddress
from dyn_cli.process.tuning import raise_open_file_limit
from tests.support.models import model_dir
from tests.support.server import HELLO, Server, wait_until

MIB = 2**20


def serve(*flags: object) -> Server:
    return Server(model_dir(), "--backend", "sim", "--dyn-workers", 2, *flags)


def frontend_of(server: Server) -> psutil.Process:
    return psutil.Process(server.http.get("/dyn/status").json()["frontends"][0]["pid"])


async def longest_gap_s(server: Server, streams: int, disturb: Callable[[], object]) -> float:
    """Between two tokens of any stream, while `disturb` runs once."""
    body = {"messages": HELLO, "max_tokens": 200, "ignore_eos": True, "stream": True}

    def meanwhile() -> None:
        wait_until(lambda: server.total("engine_running") == streams)
        disturb()

    with closing(StreamingClient(ServerAddress(server.url), 60)) as http:
        asks = (http.ask("/v1/chat/completions", msgspec.json.encode(body)) for _ in range(streams))
        _, *answers = await asyncio.gather(asyncio.to_thread(meanwhile), *asks)
    assert [answer.output_tokens for answer in answers] == [200] * streams
    return max(b - a for answer in answers for a, b in pairwise(answer.token_times))


def measure_pause() -> None:
    with serve("--dyn-crash-window", 0) as server:
        server.ready()
        for name, disturb in {"nothing happens": lambda: None, "kill -9": server.strike}.items():
            gaps = []
            for _ in range(2 * ROUNDS):
                server.wait_until_healed()
                gaps.append(1000 * uvloop.run(longest_gap_s(server, 64, disturb)))
            report(f"longest pause of 64 streams, {name}", gaps, "ms")


def measure_crowd() -> None:
    with serve("--step-ms", 200) as server:
        result = bench(server.ready().url, "-c 2000 -n 2000 --prompt-tokens 32 --max-tokens 100")
        print(f"2,000 streams: {result['failed']} failed; inter-token {result['inter_token_ms']}")
        report("  frontend memory", [frontend_of(server).memory_info().rss / MIB], "MiB")


def measure_memory() -> None:
    with serve("--step-ms", 0, "--num-blocks", 2048) as server:
        processes = {"frontend": frontend_of(server.ready())}
        processes |= {worker["id"]: psutil.Process(worker["pid"]) for worker in server.workers()}
        sizes: dict[str, list[int]] = {name: [] for name in processes}
        for _ in range(10):
            assert not bench(server.url, "-c 32 -n 10000 --prompt-tokens 64 --max-tokens 8")[
                "failed"
            ]
            for name, process in processes.items():
                sizes[name].append(round(process.memory_info().rss / MIB))
    for name, series in sizes.items():
        print(f"{name}, MiB after each 10,000 requests: {series}")


def measure_huge() -> None:
    text = "The quick brown fox, 12 of them. " * (5_000_000 // 33)
    body = msgspec.json.encode({"messages": [{"role": "user", "content": text}]})
    seconds, grown, gaps = [], [], []

    def send() -> None:
        started = time.perf_counter()
        assert server.http.post("/v1/chat/completions", content=body).status_code == 400
        seconds.append(time.perf_counter() - started)

    for _ in range(ROUNDS):
        with serve() as server:
            server.ready().chat()
            before = (frontend := frontend_of(server)).memory_info().rss
            gaps.append(1000 * uvloop.run(longest_gap_s(server, 4, send)))
            peak_kib = (
                Path(f"/proc/{frontend.pid}/status").read_text().split("VmHWM:")[1].split()[0]
            )
            grown.append((int(peak_kib) * 1024 - before) / MIB)
    report("a 5 MB prompt is refused in", [1000 * s for s in seconds], "ms")
    report("  the frontend's peak grows by", grown, "MiB")
    report("  longest pause of other streams", gaps, "ms")


if __name__ == "__main__":
    raise_open_file_limit()
    for measure in (measure_pause, measure_crowd, measure_memory, measure_huge):
        if not sys.argv[1:] or measure.__name__.removeprefix("measure_") in sys.argv:
            measure()
