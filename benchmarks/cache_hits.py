"""Compare the prefix cache hit rates of dyn's router and NVIDIA Dynamo's.

Clients hold six-turn conversations with four simulated workers. Workload A has many short
conversations, and B has fewer long ones.

Dynamo's workers listen on every interface, so run this in a network namespace.
"""

import asyncio
import statistics
from collections import Counter
from random import Random
from typing import NamedTuple

import httpx

from benchmarks.support.console import add_rounds_argument, build_parser
from benchmarks.support.servers import build_dyn_commands, build_dynamo_commands, run_system

WORKERS = 4
BLOCKS_PER_WORKER = 2048
TURNS = 6
SYSTEM_TOKENS = 1000
TURN_TOKENS = 150
MEAN_THINK_TIME_S = 0.7
ONE_TOKEN_WORDS = "the sea fox red ran old man sky day cat sun dog big new way far".split()  # noqa: SIM905

Conversation = list[dict[str, str]]


class ChatWorkload(NamedTuple):
    """A set of conversations, each of which starts with one of a few system prompts."""

    clients: int
    conversations: int
    system_prompts: int
    first_message_tokens: int
    response_tokens: int


class RoutingOutcome(NamedTuple):
    """How well one system routed one run of a workload."""

    hit_rate: float
    busiest_share: float
    """The busiest worker's requests over the mean, or 0 if the server names no workers."""


WORKLOADS = {"A": ChatWorkload(32, 64, 8, 800, 48), "B": ChatWorkload(16, 32, 4, 4500, 32)}


def build_conversations(workload: ChatWorkload, random: Random) -> list[Conversation]:
    """Make up whole conversations, responses included, so every server gets the same prompts."""

    def build_message(role: str, tokens: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(random.choices(ONE_TOKEN_WORDS, k=tokens))}

    systems = [build_message("system", SYSTEM_TOKENS) for _ in range(workload.system_prompts)]
    conversations = []
    for _ in range(workload.conversations):
        messages = [random.choice(systems), build_message("user", workload.first_message_tokens)]
        for _ in range(TURNS):
            messages.append(build_message("assistant", workload.response_tokens))
            messages.append(build_message("user", TURN_TOKENS))
        conversations.append(messages)
    return conversations


async def run_workload(url: str, workload: ChatWorkload, seed: int) -> RoutingOutcome:
    random, tokens, requests_by_worker = Random(seed), Counter[str](), Counter[str]()
    remaining = build_conversations(workload, random)

    async def run_client(http: httpx.AsyncClient) -> None:
        while remaining:
            messages = remaining.pop()
            for turn in range(1, TURNS + 1):
                body = {
                    "model": "m",
                    "messages": messages[: 2 * turn],
                    "max_tokens": workload.response_tokens,
                }
                response = (await http.post("/v1/chat/completions", json=body)).raise_for_status()
                usage = response.json()["usage"]
                details = usage.get("prompt_tokens_details") or {}
                tokens["prompt"] += usage["prompt_tokens"]
                tokens["cached"] += details.get("cached_tokens") or 0
                requests_by_worker.update(response.headers.get_list("x-dyn-worker"))
                await asyncio.sleep(MEAN_THINK_TIME_S * random.uniform(0, 2))

    async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as http:
        await asyncio.gather(*(run_client(http) for _ in range(workload.clients)))
    mean_requests = workload.conversations * TURNS / WORKERS
    most_requests = max(requests_by_worker.values(), default=0)
    return RoutingOutcome(tokens["cached"] / tokens["prompt"], most_requests / mean_requests)


def print_outcomes(label: str, outcomes: list[RoutingOutcome]) -> None:
    hit_rates, busiest_shares = zip(*outcomes, strict=True)
    line = f"{label:28} hit rate {statistics.median(hit_rates):.1%}"
    line += f" ({min(hit_rates):.1%} to {max(hit_rates):.1%})"
    if any(busiest_shares):
        line += f"; no worker got over {max(busiest_shares):.2f} times its share of requests"
    print(line, flush=True)


def main(argv: list[str]) -> None:
    parser = build_parser("cache-hits", __doc__)
    parser.add_argument("model", help="a model directory; its weights are not needed")
    parser.add_argument(
        "--dynamo-python", help="a Python interpreter that has ai-dynamo (default: only dyn runs)"
    )
    add_rounds_argument(parser, default=3)
    args = parser.parse_args(argv)
    flags = f"--num-blocks {BLOCKS_PER_WORKER}"
    systems = {
        "dyn": build_dyn_commands(args.model, WORKERS, flags),
        "dyn, 4 frontends": build_dyn_commands(args.model, WORKERS, f"{flags} --dyn-frontends 4"),
    }
    if args.dynamo_python:
        mocker_flags = f"--speedup-ratio 1 --num-gpu-blocks-override {BLOCKS_PER_WORKER}"
        for name, scale in (("Dynamo, default", 1), ("Dynamo, tuned", 10)):
            frontend_flags = f"--router-prefill-load-scale {scale}"
            systems[name] = build_dynamo_commands(
                args.dynamo_python, args.model, WORKERS, frontend_flags, mocker_flags
            )
    for workload_name, workload in WORKLOADS.items():
        outcomes: dict[str, list[RoutingOutcome]] = {name: [] for name in systems}
        for seed in range(args.rounds):
            for name, commands in systems.items():
                with run_system(commands) as system:
                    outcomes[name].append(asyncio.run(run_workload(system.url, workload, seed)))
        for name in systems:
            print_outcomes(f"workload {workload_name}, {name}", outcomes[name])
