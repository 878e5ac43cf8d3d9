"""The options of a run, checked, and the conversations that they ask for."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dyn_cli.commands.bench.workloads import COMMON_WORDS, Conversation, Shape, made_up, traced
from dyn_cli.commands.replay.trace import read_trace
from dyn_cli.config import values
from dyn_cli.config.yaml_file import read_text
from dyn_cli.core.errors import ConfigError

_LENGTHS = {"requests": 100, "prompt_tokens": 256, "max_tokens": 128}
_PREFIX = {"prefix_tokens": 1024, "prefix_groups": 1}
_TURNS = {"prefix_tokens": 0, "turns": 4, "turn_tokens": 64, "think_ms": 0}
WORKLOADS: dict[str, dict[str, Any]] = {
    "synthetic": _LENGTHS,
    "shared-prefix": _LENGTHS | _PREFIX,
    "multi-turn": _LENGTHS | _PREFIX | _TURNS,
    "trace": {"requests": None, "trace": None, "trace_block_size": 512, "speed": 1},
}
"""The options that each takes, with their defaults."""


@dataclass(frozen=True, slots=True, kw_only=True)
class BenchOptions:
    url: str | None
    name: str | None
    model: str | None
    api_key: str | None
    concurrency: int | None
    rate: float | None
    workload: str | None
    given: dict[str, Any]
    """Those of the workloads' options that the user set."""
    text: Path | None
    completions: bool
    extra: str
    warmup: int
    timeout: float
    seed: int | None
    require: Sequence[str]
    chart: Path | None
    json: bool

    def check(self) -> None:
        if self.concurrency and self.rate is not None:
            raise ConfigError("--concurrency and --rate both set the load. Keep one.")
        if "speed" in self.given and (self.concurrency or self.rate):
            raise ConfigError("--speed is for the trace's own times. Drop --concurrency or --rate.")
        positive = {"rate": self.rate, "timeout": self.timeout, "speed": self.given.get("speed")}
        for name, value in positive.items():
            if value is not None and not 0 < value < math.inf:
                raise ConfigError(f"--{name} must be a number above 0.")

    def fields(self) -> dict[str, Any]:
        try:
            return {"ignore_eos": True} | values.json_object(self.extra)
        except ValueError as error:
            raise ConfigError(f"--extra {error}.") from None

    def settings(self) -> dict[str, Any]:
        """Without `--workload`, it is the first that takes all of the given options."""
        fitting = [name for name, known in WORKLOADS.items() if self.given.keys() <= known.keys()]
        name = self.workload or next(iter(fitting), "trace")
        if name not in WORKLOADS:
            raise ConfigError(f"--workload must be one of {', '.join(WORKLOADS)}, not {name!r}.")
        for option in self.given.keys() - WORKLOADS[name].keys():
            flag = option.replace("_", "-")
            raise ConfigError(f"--{flag} has no meaning for the {name} workload. Leave it out.")
        if name == "trace" and "trace" not in self.given:
            raise ConfigError("The trace workload needs --trace FILE.")
        return {"workload": name} | WORKLOADS[name] | self.given

    def conversations(self, seed: int) -> tuple[int, Iterator[Conversation]]:
        """With the number of their requests."""
        chosen, words = self.settings(), COMMON_WORDS
        if self.text and not (words := read_text(str(self.text), "--text").split()):
            raise ConfigError(f"--text: {self.text} has no words.")
        if chosen["workload"] == "trace":
            trace = read_trace(chosen["trace"], chosen["trace_block_size"], chosen["requests"])
            return len(trace.arrivals), traced(trace, chosen["speed"], words, seed)
        shape = Shape(**{name: chosen[name] for name in chosen.keys() & set(Shape.__slots__)})
        return chosen["requests"], made_up(shape, chosen["requests"], words, seed)
