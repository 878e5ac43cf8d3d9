"""The workloads of `dyn bench`: which prompts are sent, and in which order."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from dyn_cli.commands.bench.agent import AgentWorkload
from dyn_cli.commands.bench.conversation import (
    BenchConversation,
    FollowUp,
    build_message,
    generate_text,
)
from dyn_cli.commands.bench.single_requests import SingleRequestWorkload
from dyn_cli.commands.replay.trace import RequestTrace, read_trace
from dyn_cli.commands.sample_media import build_image_part, draw_stripes
from dyn_cli.core.errors import ConfigError

# Each of these is one token in common vocabularies, so a length in words is a length in tokens.
COMMON_WORDS = """time year way day man thing world life hand part child eye place work week case
point group number fact water room area money story month book job word side kind head house friend
power hour game line end law car city name team idea body back face level door art war party result
change reason girl air force sea tree road fire light rain good new first last long great little old
right big high small large next early young few bad same able make know take see come think look
give use find tell ask seem feel try leave call""".split()  # noqa: SIM905

_LENGTH_DEFAULTS = {"requests": 100, "prompt_tokens": 256, "max_tokens": 128}
_PREFIX_DEFAULTS = {"prefix_tokens": 1024, "prefix_groups": 1}
_TURN_DEFAULTS = {"prefix_tokens": 0, "turns": 4, "turn_tokens": 64, "think_ms": 0}
_BATCH_DEFAULTS = {"requests": 100, "prompt_tokens": 64, "batch_size": 16}
_AGENT_DEFAULTS = {
    "requests": 8 * 41,  # one conversation for each of the default clients
    "prompt_tokens": 20_000,
    "prefix_tokens": 2000,
    "turns": 41,
    "turn_tokens": 640,
}
WORKLOAD_DEFAULTS: dict[str, Mapping[str, Any]] = {
    "synthetic": _LENGTH_DEFAULTS,
    "shared-prefix": _LENGTH_DEFAULTS | _PREFIX_DEFAULTS,
    "multi-turn": _LENGTH_DEFAULTS | _PREFIX_DEFAULTS | _TURN_DEFAULTS,
    "agent": _LENGTH_DEFAULTS | _TURN_DEFAULTS | _AGENT_DEFAULTS,
    "image": _LENGTH_DEFAULTS | {"image_size": 512},
    "embed": _BATCH_DEFAULTS,
    "rerank": _BATCH_DEFAULTS,
    "transcribe": {"requests": 100, "audio_seconds": 10},
    "trace": {"requests": None, "trace": None, "trace_block_size": 512, "speed": None},
}
"""The options that each workload accepts, with their defaults."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SyntheticWorkload:
    """Conversations of random text. The fields are the command-line options of the same names."""

    name: str
    requests: int
    prompt_tokens: int
    max_tokens: int
    prefix_tokens: int = 0
    prefix_groups: int = 1
    turns: int = 1
    turn_tokens: int = 0
    think_ms: int = 0
    image_size: int = 0

    def generate(self, words: Sequence[str], seed: int) -> Iterator[BenchConversation]:
        """Yield conversations that have `requests` requests in total."""
        random = Random(seed)
        system_prompts = [
            generate_text(words, self.prefix_tokens, random) for _ in range(self.prefix_groups)
        ]
        for sent in range(0, self.requests, self.turns):
            first = build_message("user", generate_text(words, self.prompt_tokens, random))
            if self.image_size:
                image = build_image_part(draw_stripes(self.image_size, random))
                first["content"] = [image, {"type": "text", "text": first["content"]}]
            follow_ups = [
                FollowUp(build_message("user", generate_text(words, self.turn_tokens, random)))
                for _ in range(min(self.turns, self.requests - sent) - 1)
            ]
            system_prompt = random.choice(system_prompts)
            system = [build_message("system", system_prompt)] if system_prompt else []
            yield BenchConversation([*system, first], self.max_tokens, follow_ups)


@dataclass(frozen=True, slots=True)
class TraceWorkload:
    """The requests of a recorded trace, with random text in place of its hash ids."""

    trace: RequestTrace
    speed: float | None
    """The value of `--speed`, or None to keep the trace's own times."""

    name = "trace"
    think_ms = 0

    @property
    def requests(self) -> int:
        return len(self.trace.requests)

    def generate(self, words: Sequence[str], seed: int) -> Iterator[BenchConversation]:
        """Yield a one-turn conversation for each request. Equal hash ids give equal text."""
        first_ms, block_size = self.trace.requests[0].timestamp, self.trace.block_size
        for request in self.trace.requests:
            blocks = []
            for index, hash_id in enumerate(request.hash_ids):
                length = min(block_size, request.input_length - index * block_size)
                blocks.append(generate_text(words, length, Random(f"{seed}/{hash_id}")))
            start_s = (request.timestamp - first_ms) / 1000 / (self.speed or 1)
            message = build_message("user", " ".join(blocks))
            yield BenchConversation([message], request.max_tokens, start_s=start_s)


Workload = SyntheticWorkload | AgentWorkload | TraceWorkload | SingleRequestWorkload


def select_workload(name: str | None, **options: float | Path | None) -> Workload:
    """Return the workload for `--workload NAME` and its options, where None means not given.

    Without a name, the workload is the first one that accepts all of the given options.
    """
    given = {option: value for option, value in options.items() if value is not None}
    if not name:
        candidates = (n for n, known in WORKLOAD_DEFAULTS.items() if given.keys() <= known.keys())
        name = next(candidates, "trace")
    if name not in WORKLOAD_DEFAULTS:
        raise ConfigError(
            f"--workload must be one of {', '.join(WORKLOAD_DEFAULTS)}, not {name!r}."
        )
    foreign = [option for option in given if option not in WORKLOAD_DEFAULTS[name]]
    if foreign:
        flag = foreign[0].replace("_", "-")
        raise ConfigError(f"--{flag} has no meaning for the {name} workload. Leave it out.")

    values: dict[str, Any] = {**WORKLOAD_DEFAULTS[name], **given}
    if name == "agent":
        return AgentWorkload(**values)
    if name in ("embed", "rerank", "transcribe"):
        return SingleRequestWorkload(name=name, **values)
    if name != "trace":
        return SyntheticWorkload(name=name, **values)
    if values["trace"] is None:
        raise ConfigError("The trace workload needs --trace FILE.")
    if values["speed"] is not None and not 0 < values["speed"] < math.inf:
        raise ConfigError("--speed must be a number above 0.")
    trace = read_trace(values["trace"], values["trace_block_size"], limit=values["requests"])
    return TraceWorkload(trace, values["speed"])
