"""Measures how soon streams go on after a run of crashes, and whether a poison request is found."""

import asyncio
import os
import signal
import tempfile
import time
from bisect import bisect
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from dyn_cli.commands.bench.client import StreamingClient
from dyn_cli.commands.manage.address import ServerAddress
from tests.support.models import model_dir
from tests.support.plugins import CRASH_PROMPT, install_plugins
from tests.support.server import Server, wait_until

_OUTPUT_TOKENS = 400
_STEP_MS = 25


def run_resume(streams: int) -> dict[str, Any]:
    """Kill a lone worker three times under `streams` streams, and then send a poison request."""
    with tempfile.TemporaryDirectory() as directory:
        env = install_plugins(Path(directory), fragile="FRAGILE")
        flags = ("--backend", "fragile", "--step-ms", _STEP_MS, "--max-num-seqs", 2 * streams)
        sizes = ("--num-blocks", 64 * streams + 1024, "--dyn-crash-window", 0)
        # The time to compute the prompts again is the engine's, so it is left out.
        flags += ("--prefill-tokens-per-s", 0, "--max-num-batched-tokens", 2**20)
        with Server(model_dir(), *flags, *sizes, env=env) as server:
            server.ready()
            after_kills = uvloop.run(_stream(server, streams, _kill_three_times))
            after_poison = uvloop.run(_stream(server, streams, _send_poison))
    return {"streams": streams, "three kills": after_kills, "poison request": after_poison}


async def _stream(server: Server, streams: int, disturb: Any) -> dict[str, Any]:
    def build_body(number: int) -> bytes:
        fields = {"max_tokens": _OUTPUT_TOKENS, "ignore_eos": True, "stream": True}
        return msgspec.json.encode({"prompt": f"Number {number}:", **fields})

    def disturb_once_all_run() -> dict[str, Any]:
        wait_until(lambda: server.total("engine_running") == streams)
        return disturb(server)

    with closing(StreamingClient(ServerAddress(server.url), 300)) as http:
        requests = (http.post("/v1/completions", build_body(n)) for n in range(streams))
        report, *responses = await asyncio.gather(
            asyncio.to_thread(disturb_once_all_run), *requests
        )
    back_at = report.pop("back_at")
    resumed = (r.token_times[bisect(r.token_times, back_at) :][:1] for r in responses)
    return report | {
        "failed streams": sum(
            r.output_tokens != _OUTPUT_TOKENS or bool(r.error) for r in responses
        ),
        "seconds until the last stream goes on": round(
            max(times[0] for times in resumed if times) - back_at, 2
        ),
    }


def _kill_three_times(server: Server) -> dict[str, Any]:
    for pause_s in (1, 1, 0):
        pid = server.workers()[0]["pid"]
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda pid=pid: _get_ready_pid(server) not in (None, pid))
        back_at = time.perf_counter()
        time.sleep(pause_s)
    return {"back_at": back_at}


def _send_poison(server: Server) -> dict[str, Any]:
    restarts = server.workers()[0]["restarts"]
    status = server.complete(CRASH_PROMPT).status_code
    wait_until(lambda: _get_ready_pid(server))
    crashes = server.workers()[0]["restarts"] - restarts
    return {"back_at": time.perf_counter(), "status": status, "crashes": crashes}


def _get_ready_pid(server: Server) -> int | None:
    (worker,) = server.workers()
    return worker["pid"] if worker["state"] == "ready" else None
