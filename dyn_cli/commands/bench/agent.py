"""The `agent` workload: the requests of a coding agent, which resend a long history of calls."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

from dyn_cli.commands.bench.conversation import (
    BenchConversation,
    FollowUp,
    Json,
    build_message,
    generate_text,
)

_NUM_TOOLS = 20
_PARAMETERS = ("path", "pattern", "command", "reason")
_TASK_WORDS = 60
_LINE_CHARS = 72


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentWorkload:
    """Conversations with tools, in which every turn adds one call and its result.

    The fields are the command-line options of the same names.
    """

    requests: int
    prompt_tokens: int
    max_tokens: int
    prefix_tokens: int
    turns: int
    turn_tokens: int
    think_ms: int

    name = "agent"

    def generate(self, words: Sequence[str], seed: int) -> Iterator[BenchConversation]:
        """Yield conversations that have `requests` requests in total."""
        # An agent's tools and system prompt are the same for all of its users, and so in every run.
        fixed, random = Random(0), Random(seed)
        tools = [_generate_tool(number, words, fixed) for number in range(_NUM_TOOLS)]
        system = build_message("system", generate_text(words, self.prefix_tokens, fixed))
        for sent in range(0, self.requests, self.turns):
            messages = [system, build_message("user", generate_text(words, _TASK_WORDS, random))]
            for _ in range(self.prompt_tokens // self.turn_tokens):
                remark = generate_text(words, 12, random)
                messages += self._generate_call(words, random).build_messages(remark)
            num_follow_ups = min(self.turns, self.requests - sent) - 1
            follow_ups = [self._generate_call(words, random) for _ in range(num_follow_ups)]
            yield BenchConversation(messages, self.max_tokens, follow_ups, tools)

    def _generate_call(self, words: Sequence[str], random: Random) -> FollowUp:
        call_id = f"call_{random.getrandbits(64):016x}"
        arguments = {name: generate_text(words, 3, random) for name in _PARAMETERS[:2]}
        name = f"tool_{random.randrange(_NUM_TOOLS)}"
        function = {"name": name, "arguments": json.dumps(arguments)}
        lines = textwrap.fill(generate_text(words, self.turn_tokens, random), _LINE_CHARS)
        result = build_message("tool", lines) | {"tool_call_id": call_id}
        return FollowUp(result, [{"id": call_id, "type": "function", "function": function}])


def _generate_tool(number: int, words: Sequence[str], random: Random) -> Json:
    properties = {
        name: {"type": "string", "description": generate_text(words, 8, random)}
        for name in _PARAMETERS
    }
    function = {
        "name": f"tool_{number}",
        "description": generate_text(words, 30, random),
        "parameters": {"type": "object", "properties": properties, "required": _PARAMETERS[:2]},
    }
    return {"type": "function", "function": function}
