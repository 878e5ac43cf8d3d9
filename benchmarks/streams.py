"""Measure the frontend's CPU time per token for each kind of streamed output, in each API.

Each ratio is to the text of a chat completion in the same round, so 1 means the same cost. The
replies are scripted on `sim`, with Qwen3's formats, and every token is one write to the client.
"""

import asyncio
import json
from contextlib import closing
from typing import Any

import httpx
import msgspec
import uvloop

from benchmarks.support.console import add_rounds_argument, build_parser, print_median
from benchmarks.support.servers import RunningSystem, build_dyn_commands, read_cpu_s, run_system
from dyn_cli.commands.bench.client import StreamingClient
from dyn_cli.commands.bench.workloads import COMMON_WORDS
from dyn_cli.commands.manage.address import ServerAddress
from tests.support.chats import tool
from tests.support.models import model_dir
from tests.support.server import HELLO

STREAMS = 64
FLAGS = "--step-ms 4 --tool-call-parser hermes --reasoning-parser qwen3 --dyn-max-output-delay 0"
_TEXT = " ".join(COMMON_WORDS * 6)
_CALL = json.dumps({"name": "write", "arguments": {"text": _TEXT}})
REPLIES = {
    "text": _TEXT,
    "reasoning": f"<think>{_TEXT}</think>Done.",
    "tool arguments": f"<tool_call>\n{_CALL}\n</tool_call>",
}
_TOOL = tool("write", text={"type": "string"})
_SCHEMA = _TOOL["function"]["parameters"]
BODIES: dict[str, dict[str, Any]] = {
    "chat/completions": {"messages": HELLO, "tools": [_TOOL]},
    "messages": {
        "messages": HELLO,
        "tools": [{"name": "write", "input_schema": _SCHEMA}],
        "max_tokens": 2000,
    },
    "responses": {"input": HELLO, "tools": [{"type": "function", **_TOOL["function"]}]},
}


async def send_streams(url: str, route: str, reply: str) -> None:
    body = BODIES[route] | {"model": "m", "stream": True, "dyn": {"sim": {"reply": reply}}}
    with closing(StreamingClient(ServerAddress(url), 60)) as client:
        encoded = msgspec.json.encode(body)
        await asyncio.gather(*(client.post(f"/v1/{route}", encoded) for _ in range(STREAMS)))


def count_output_tokens(system: RunningSystem) -> int:
    workers = httpx.get(f"{system.url}/dyn/status", trust_env=False).json()["workers"]
    return sum(rank["output_tokens"] for worker in workers for rank in worker["ranks"])


def measure_us_per_token(system: RunningSystem, route: str, reply: str) -> float:
    tokens_before, cpu_before_s = count_output_tokens(system), read_cpu_s(system.frontends)
    uvloop.run(send_streams(system.url, route, reply))
    cpu_s = read_cpu_s(system.frontends) - cpu_before_s
    return 1e6 * cpu_s / (count_output_tokens(system) - tokens_before)


def main(argv: list[str]) -> None:
    parser = build_parser("streams", __doc__)
    add_rounds_argument(parser)
    num_rounds = parser.parse_args(argv).rounds
    cases = [(route, kind) for route in BODIES for kind in REPLIES]
    with run_system(build_dyn_commands(model_dir(), 2, FLAGS)) as system:
        measure_us_per_token(system, "chat/completions", _TEXT)  # a warm-up
        rounds = [
            {
                (route, kind): measure_us_per_token(system, route, REPLIES[kind])
                for route, kind in (reversed(cases) if number % 2 else cases)
            }
            for number in range(num_rounds)
        ]
    print_median("/v1/chat/completions, text", [costs[cases[0]] for costs in rounds], "us")
    for route, kind in cases[1:]:
        ratios = [costs[route, kind] / costs[cases[0]] for costs in rounds]
        print_median(f"/v1/{route}, {kind}", ratios, "times")
