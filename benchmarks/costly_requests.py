"""Measure what the costliest requests that the limits allow do to other clients.

Each request goes to a fresh server on `sim` with the default limits, beside one plain stream. The
table has the longest pause in that stream, and the growth of the frontend's peak memory.
"""

import http.client
import json
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.failures import find_frontend, read_peak_rss
from benchmarks.support.console import MIB, add_measurements_argument, build_parser
from tests.support.chats import TOOL_TEMPLATE, say, tool
from tests.support.models import model_dir
from tests.support.server import HELLO, Server

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_HUGE = 31 * MIB
_LONG = {"ignore_eos": True, "max_tokens": 3000}
_SCHEMA = {f"key{n}": {"type": "string", "description": "a word " * 8} for n in range(58)}

REQUESTS: dict[str, Callable[[], tuple[str, dict[str, Any]]]] = {
    "none": lambda: (_CHAT, {"messages": HELLO, **_LONG}),
    "text": lambda: (_CHAT, {"messages": [say("user", "1" * _HUGE)]}),
    "wide-text": lambda: (_CHAT, {"messages": [say("user", "🦊" + "1" * _HUGE)]}),
    "reasoning": lambda: (
        _CHAT,
        {"messages": [*HELLO, say("assistant", "", reasoning_content="1" * _HUGE)]},
    ),
    "messages": lambda: (
        "/v1/messages",
        {"max_tokens": 1, "messages": [*HELLO, *[say("assistant", "a " * 750)] * 19_998, *HELLO]},
    ),
    "too-many-messages": lambda: (_CHAT, {"messages": HELLO * 130_000}),
    "items": lambda: ("/v1/responses", {"input": [say("assistant", "a " * 150)] * 80_000}),
    "parts": lambda: (
        _CHAT,
        {"messages": [say("user", [{"type": "text", "text": "a"}] * 130_000)]},
    ),
    "values": lambda: (_CHAT, {"messages": HELLO, "max_tokens": 1, "metadata": [[]] * 130_000}),
    "too-many-values": lambda: (_CHAT, {"messages": HELLO * 600_000}),
    "strings": lambda: (_CHAT, {"messages": HELLO, "max_tokens": 1, "other": ["ab"] * 690_000}),
    "token-ids": lambda: (_COMPLETIONS, {"prompt": [1000] * 2_000_000}),
    "tools": lambda: (
        _CHAT,
        {"messages": HELLO, "tools": [tool(f"f{n}", **_SCHEMA) for n in range(2048)]},
    ),
    "logprobs": lambda: (
        _CHAT,
        {"messages": HELLO, "n": 8, "logprobs": True, "top_logprobs": 20, **_LONG},
    ),
    "too-many-logprobs": lambda: (
        _CHAT,
        {"messages": HELLO, "n": 24, "logprobs": True, "top_logprobs": 20, **_LONG},
    ),
    "prompt-logprobs": lambda: (
        _COMPLETIONS,
        {"prompt": [[1000] * 8000] * 3, "prompt_logprobs": 20, "max_tokens": 1},
    ),
    "choices": lambda: (_COMPLETIONS, {"prompt": "a", "n": 1024, **_LONG, "max_tokens": 1000}),
    "ambiguous-grammar": lambda: (
        _COMPLETIONS,
        {
            "prompt": "a",
            "max_tokens": 20,
            "structured_outputs": {"grammar": "root ::= e\ne ::= e e | [a-z ]"},
        },
    ),
}


def send(name: str, url: str) -> int:
    """Send one of `REQUESTS`, and return its status. This runs in a process of its own."""
    route, body = REQUESTS[name]()
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    connection.request("POST", route, json.dumps(body, ensure_ascii=False).encode())
    response = connection.getresponse()
    response.read()
    return response.status


def measure(name: str, sender: ProcessPoolExecutor) -> None:
    flags = ("--chat-template", TOOL_TEMPLATE, "--step-ms", 2, "--num-blocks", 2**16)
    speed = ("--prefill-tokens-per-s", 10**7, "--context-tokens-per-s", 10**9)
    with Server(model_dir(), "--backend", "sim", *flags, *speed) as server:
        server.ready().chat(structured_outputs={"choice": ["a"]})
        frontend = find_frontend(server)
        Path(f"/proc/{frontend.pid}/clear_refs").write_text("5")  # resets the peak
        rss_before, started_at = frontend.memory_info().rss, time.perf_counter()
        status, pause_s = None, 0.0
        while not (status and status.done()):
            with server.stream(ignore_eos=True, priority=-1, after=2) as events:
                status = status or sender.submit(send, name, server.url)
                previous = time.perf_counter()
                for _ in events:
                    now = time.perf_counter()
                    pause_s, previous = max(pause_s, now - previous), now
                    if status.done():
                        break
        growth_mib = (read_peak_rss(frontend) - rss_before) / MIB
    seconds = time.perf_counter() - started_at
    row = f"{status.result():6} {seconds:8.1f} {1000 * pause_s:9.0f} {growth_mib:11.0f}"
    print(f"{name:20} {row}", flush=True)


def main(argv: list[str]) -> None:
    parser = build_parser("costly-requests", __doc__)
    add_measurements_argument(parser, REQUESTS)
    names = parser.parse_args(argv).measurements
    print(f"{'request':20} status  seconds  pause ms  growth MiB")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as sender:
        for name in names:
            measure(name, sender)
