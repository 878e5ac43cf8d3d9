"""A short chaos run on a real engine, with grammars and tool calls among the requests."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from typing import Any

from tests.support.chats import TOOL_TEMPLATE, say
from tests.support.engines import RealEngine, kill_engine_core
from tests.support.models import model_dir
from tests.support.server import Server, wait_until

_PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "days": {"enum": [1, 2, 3]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
_TRIP = {"type": "array", "items": _PLACE, "minItems": 3, "maxItems": 3}
_PARAMETERS = {"type": "object", "properties": {"stops": _TRIP}, "required": ["stops"]}
_TOOL = {
    "type": "function",
    "function": {"name": "plan", "parameters": _PARAMETERS, "strict": True},
}
_REQUESTS = [
    {"max_tokens": 60, "ignore_eos": True},
    {"max_tokens": 120, "structured_outputs": {"json": _TRIP}},
    {"max_tokens": 60, "structured_outputs": {"regex": "([A-Z][a-z]{2,8}, ){12}end"}},
    {"max_tokens": 120, "tools": [_TOOL], "tool_choice": "required", "parallel_tool_calls": False},
    {"max_tokens": 60, "min_tokens": 60, "tools": [_TOOL]},
]
_TOKENS_BETWEEN_FAULTS = 40


def run_on_engine(engine: RealEngine, faults: int) -> dict[str, Any]:
    """Stream greedy responses without faults and then through `faults`, and compare them."""
    flags = ("--chat-template", TOOL_TEMPLATE, "--dyn-crash-window", 0, "--dyn-drain-timeout", 0)
    context_flag = "--max-model-len" if engine.name == "vllm" else "--context-length"
    with (
        engine.serve(model_dir(weights=True), *flags, context_flag, 1024) as server,
        ThreadPoolExecutor(len(_REQUESTS) + 1) as threads,
    ):
        expected = list(threads.map(lambda fields: _stream(server, fields), _REQUESTS))
        has_ended = threading.Event()
        injecting = threads.submit(_inject_faults, server, faults, has_ended)
        try:
            actual = list(threads.map(lambda fields: _stream(server, fields), _REQUESTS))
        finally:
            has_ended.set()
        injected, moves = injecting.result(), server.model()["moves"]
        server.wait_until_all_ready()
    pairs = zip(expected, actual, strict=True)
    problems = {"changed responses": [(old, new) for old, new in pairs if old != new]}
    return {"engine": str(engine), "faults": injected, "moves": moves, "problems": problems}


def _stream(server: Server, fields: dict[str, Any]) -> str:
    pieces = []
    question = [say("user", "Plan a trip through Norway.")]
    with server.stream(question, temperature=0, **fields) as events:
        for event in events:
            if event == "[DONE]":
                continue
            if "error" in event:
                return json.dumps(event)
            delta = event["choices"][0]["delta"]
            pieces += (delta.get(name) or "" for name in ("reasoning", "content"))
            pieces += (call["function"]["arguments"] for call in delta.get("tool_calls", ()))
    return "".join(pieces)


def _inject_faults(server: Server, faults: int, has_ended: threading.Event) -> int:
    kinds = cycle(
        [
            kill_engine_core,
            lambda worker: os.kill(worker["pid"], signal.SIGKILL),
            lambda worker: os.kill(worker["pid"], signal.SIGTERM),
        ]
    )
    for injected in range(faults):
        target = server.total("output_tokens") + _TOKENS_BETWEEN_FAULTS
        wait_until(lambda n=target: has_ended.is_set() or server.total("output_tokens") >= n, 500)
        if has_ended.is_set():
            return injected
        (worker,) = server.workers()
        next(kinds)(worker)
        wait_until(lambda old=worker: server.workers()[0]["restarts"] > old["restarts"])
        server.wait_until_all_ready()
    return faults
