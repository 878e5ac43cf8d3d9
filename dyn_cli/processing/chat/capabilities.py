"""Learns, by rendering small conversations, which shape of messages a template takes.

No one shape suits all templates, and several drop what they do not expect without a word.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.processing.chat.normalize import (
    Message,
    TemplateCapabilities,
    normalize,
    normalize_tools,
)

Tools = Sequence[dict[str, Any]]
Render = Callable[[list[Message], Tools | None, bool], str]
"""Takes messages, tools and whether to add the generation prompt. Raises `InvalidRequest`."""

CALL_NAME, CALL_ARGUMENTS = "probe_function", {"probe_key": "PROBE_VALUE"}
QUESTION = "PROBE_QUESTION"
TOOLS: Tools = [
    {
        "type": "function",
        "function": {
            "name": CALL_NAME,
            "description": "PROBE_DESCRIPTION",
            "parameters": {
                "type": "object",
                "properties": {"probe_key": {"type": "string", "description": "A key."}},
                "required": ["probe_key"],
            },
        },
    }
]


def say(role: str, content: object, **more: object) -> Message:
    return {"role": role, "content": content, **more}


def tool_turn(calls: int = 1, **assistant: Any) -> list[Message]:
    """A question, an assistant's calls, and their results."""
    ids = [f"call_probe00000000{n}" for n in range(calls)]
    tool_calls = [
        {
            "id": call_id,
            "type": "function",
            "function": {
                "name": CALL_NAME,
                "arguments": json.dumps(CALL_ARGUMENTS).replace("VALUE", "VALUE" + "2" * n),
            },
        }
        for n, call_id in enumerate(ids)
    ]
    return [
        say("user", QUESTION),
        say("assistant", "", tool_calls=tool_calls) | assistant,
        *(say("tool", f"PROBE_RESULT{n}", tool_call_id=call_id) for n, call_id in enumerate(ids)),
    ]


@dataclass(slots=True)
class Prober:
    render: Render
    shape: TemplateCapabilities

    def text(
        self, messages: list[Message], tools: Tools = (), *, prompts: bool = True, **changes: Any
    ) -> str:
        """Empty if the template fails."""
        shape = replace(self.shape, **changes)
        try:
            return self.render(normalize(messages, shape), normalize_tools(tools, shape), prompts)
        except InvalidRequest:
            return ""

    def settle(self, works: Callable[..., object], *candidates: dict[str, Any]) -> bool:
        """Keeps the shape if it works, or else takes the first change with which it does."""
        for changes in ({}, *candidates):
            if works(**changes):
                self.shape = replace(self.shape, **changes)
                return True
        return False

    def shows(
        self, messages: list[Message], *markers: str, tools: Tools = ()
    ) -> Callable[..., bool]:
        def works(**changes: Any) -> bool:
            text = self.text(messages, tools, **changes)
            return bool(text) and all(marker in text for marker in markers)

        return works


def learn_shape(render: Render, source: str) -> TemplateCapabilities:
    """Each change is made only where the template would fail or lose something without it."""
    prober = Prober(render, TemplateCapabilities())
    question = say("user", QUESTION)
    system = say("system", "PROBE_SYSTEM")
    prober.settle(prober.shows([question], QUESTION), {"tools_always_a_list": True})
    prober.settle(prober.shows([system, question], "PROBE_SYSTEM"), {"system": "folded"})
    late = [system, question, say("assistant", "Yes."), say("system", "PROBE_LATE"), question]
    prober.settle(prober.shows(late, "PROBE_SYSTEM", "PROBE_LATE"), {"system": "first"})
    prober.settle(prober.shows([system], "PROBE_SYSTEM"), {"system_needs_a_user": True})
    answered = prober.shows([system, question, say("assistant", "Yes.")], "PROBE_SYSTEM")
    prober.settle(answered, {"system_needs_a_user_last": True})
    # A template that just prints any role it is given has not been trained on this one.
    if "developer" in source:
        shows = prober.shows([say("developer", "PROBE_SYSTEM"), question], "PROBE_SYSTEM")
        prober.shape = replace(prober.shape, developer=shows(developer=True))
    _learn_tool_turns(prober)
    return replace(prober.shape, roles_with_parts=_roles_with_parts(prober))


def losses(render: Render, shape: TemplateCapabilities) -> list[str]:
    """What the template leaves out of a conversation with tools, however it is shaped."""
    prober = Prober(render, shape)
    turn = [say("system", "PROBE_SYSTEM"), *tool_turn(content="PROBE_REMARK")]
    text = prober.text(turn, TOOLS)
    markers = {
        "PROBE_DESCRIPTION": "the tools' definitions",
        "PROBE_SYSTEM": "the system message after a tool's result",
        "PROBE_REMARK": "an assistant's text beside its tool calls",
    }
    return [what for marker, what in markers.items() if text and marker not in text]


def _learn_tool_turns(prober: Prober) -> None:
    bare_tool = [{"type": "function", "function": {"name": CALL_NAME}}]
    prober.settle(prober.shows([say("user", QUESTION)], tools=bare_tool), {"whole_tools": True})

    def shows_a_turn(**changes: Any) -> bool:
        text = prober.text(tool_turn(), TOOLS, **changes)
        return "PROBE_VALUE" in text and "PROBE_RESULT0" in text and '\\"PROBE_VALUE' not in text

    fixes: list[dict[str, Any]] = [
        {"arguments_as_object": objects, **extra}
        for extra in ({}, {"named_results": True}, {"short_call_ids": True})
        for objects in (False, True)
    ]
    prober.settle(shows_a_turn, *fixes, {"tool_turns_as_text": True})
    parallel = prober.shows(tool_turn(calls=2), "PROBE_VALUE2", "PROBE_RESULT1", tools=TOOLS)
    prober.settle(parallel, {"one_call_per_turn": True})
    both = prober.shows(tool_turn(content="Remark.", reasoning_content="Thought."), tools=TOOLS)
    prober.settle(both, {"remark_joins_reasoning": True})


def _roles_with_parts(prober: Prober) -> frozenset[str]:
    parts = [{"type": "text", "text": "PROBE_ONE"}, {"type": "text", "text": "PROBE_TWO"}]
    question = say("user", QUESTION)
    *asked, result = tool_turn()
    conversations = {
        "system": [say("system", parts), question],
        "user": [say("user", parts)],
        "assistant": [question, say("assistant", parts), question],
        "tool": [*asked, result | {"content": parts}],
    }

    def takes_parts(role: str) -> bool:
        text = prober.text(conversations[role], roles_with_parts=frozenset([role]))
        leaks = "'PROBE_ONE'" in text or '"PROBE_ONE"' in text
        return "PROBE_ONE" in text and "PROBE_TWO" in text and not leaks

    return frozenset(filter(takes_parts, conversations))
