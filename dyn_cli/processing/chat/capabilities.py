"""Finds out what a chat template supports, by rendering small test conversations.

No single form of messages suits every template, and several templates silently drop what they do
not expect. So each test conversation contains sentinel strings such as `PROBE_SYSTEM`, and passes
only if they all appear in the rendered prompt.
"""

import json
import os.path
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.processing.chat.call_text import render_with_call_text
from dyn_cli.processing.chat.normalize import (
    Message,
    TemplateCapabilities,
    normalize_messages,
    normalize_tools,
)
from dyn_cli.processing.chat.tool_results import are_results_paired, pair_results

Tools = Sequence[dict[str, Any]]
RenderMessages = Callable[[list[Message], Tools | None, bool], str]
"""Renders messages and tools, with or without the generation prompt, or raises `InvalidRequest`."""

PROBE_QUESTION = "PROBE_QUESTION"
PROBE_FUNCTION = "probe_function"
PROBE_TOOLS: Tools = [
    {
        "type": "function",
        "function": {
            "name": PROBE_FUNCTION,
            "description": "PROBE_DESCRIPTION",
            "parameters": {
                "type": "object",
                "properties": {"probe_key": {"type": "string", "description": "A key."}},
                "required": ["probe_key"],
            },
        },
    }
]


def make_message(role: str, content: object, **fields: object) -> Message:
    return {"role": role, "content": content, **fields}


def make_tool_turn(values: Sequence[str] = ("PROBE_VALUE",), **assistant: Any) -> list[Message]:
    """Return a question, an assistant's message with one call for each value, and the results."""
    calls = [
        {
            "id": f"call_probe00000000{n}",
            "type": "function",
            "function": {"name": PROBE_FUNCTION, "arguments": json.dumps({"probe_key": value})},
        }
        for n, value in enumerate(values)
    ]
    results = [
        make_message("tool", f"PROBE_RESULT{n}", tool_call_id=call["id"])
        for n, call in enumerate(calls)
    ]
    return [
        make_message("user", PROBE_QUESTION),
        make_message("assistant", "", tool_calls=calls) | assistant,
        *results,
    ]


def render_conversation(
    render_messages: RenderMessages,
    capabilities: TemplateCapabilities,
    messages: list[Message],
    tools: Tools,
    add_generation_prompt: bool,
) -> str:
    """Render OpenAI messages with all the workarounds that `capabilities` asks for."""

    def render(normalized: list[Message]) -> str:
        if capabilities.needs_null_content:
            normalized = [
                message | {"content": message["content"] or None}
                if "tool_calls" in message
                else message
                for message in normalized
            ]
        return render_messages(
            normalized, normalize_tools(tools, capabilities), add_generation_prompt
        )

    if capabilities.needs_every_result and not are_results_paired(messages):
        messages = pair_results(messages)
    messages = normalize_messages(messages, capabilities)
    if capabilities.call_opener:
        return render_with_call_text(messages, capabilities.call_opener, render)
    return render(messages)


@dataclass(slots=True)
class TemplateProber:
    """Renders test conversations with one template, and collects the workarounds that it needs."""

    render_messages: RenderMessages
    capabilities: TemplateCapabilities

    def render(
        self,
        messages: list[Message],
        tools: Tools = (),
        *,
        add_generation_prompt: bool = True,
        **changes: Any,
    ) -> str:
        """Render with `changes` applied to the capabilities. Return "" if the template fails."""
        capabilities = replace(self.capabilities, **changes)
        try:
            return render_conversation(
                self.render_messages, capabilities, messages, tools, add_generation_prompt
            )
        except InvalidRequest:
            return ""

    def make_test(
        self, messages: list[Message], *sentinels: str, tools: Tools = ()
    ) -> Callable[..., bool]:
        """Return a test that passes if, given some changes, the prompt has all the sentinels."""

        def test(**changes: Any) -> bool:
            text = self.render(messages, tools, **changes)
            return bool(text) and all(sentinel in text for sentinel in sentinels)

        return test

    def apply_first_fix(self, test: Callable[..., bool], *fixes: dict[str, Any]) -> None:
        """Adopt the first change to the capabilities that makes `test` pass, if it fails now."""
        for changes in ({}, *fixes):
            if test(**changes):
                self.capabilities = replace(self.capabilities, **changes)
                return


def probe_capabilities(render_messages: RenderMessages, source: str) -> TemplateCapabilities:
    """Probe a template, and enable only the workarounds without which it fails or loses text."""
    prober = TemplateProber(render_messages, TemplateCapabilities())
    renders_question = prober.make_test([make_message("user", PROBE_QUESTION)], PROBE_QUESTION)
    prober.apply_first_fix(renders_question, {"needs_tools_list": True})
    exchange = [make_message("user", PROBE_QUESTION), make_message("assistant", "Yes.")]
    prober.apply_first_fix(
        prober.make_test([*exchange, exchange[0]]), {"needs_reasoning_field": True}
    )
    _probe_system_messages(prober, source)
    _probe_tool_turns(prober)
    return replace(prober.capabilities, roles_with_content_parts=_find_roles_with_parts(prober))


def find_template_losses(
    render_messages: RenderMessages, capabilities: TemplateCapabilities
) -> list[str]:
    """Describe what the template omits from a conversation with tools, despite all workarounds."""
    messages = [make_message("system", "PROBE_SYSTEM"), *make_tool_turn(content="PROBE_REMARK")]
    text = TemplateProber(render_messages, capabilities).render(messages, PROBE_TOOLS)
    descriptions = {
        "PROBE_DESCRIPTION": "the tools' definitions",
        "PROBE_SYSTEM": "the system message after a tool's result",
        "PROBE_REMARK": "an assistant's text beside its tool calls",
    }
    return [lost for sentinel, lost in descriptions.items() if text and sentinel not in text]


def _probe_system_messages(prober: TemplateProber, source: str) -> None:
    system = make_message("system", "PROBE_SYSTEM")
    late_system = make_message("system", "PROBE_LATE")
    question = make_message("user", PROBE_QUESTION)
    reply = make_message("assistant", "Yes.")

    test = prober.make_test([system, question], "PROBE_SYSTEM")
    prober.apply_first_fix(test, {"system_position": "unsupported"})
    messages = [system, question, reply, late_system, question]
    test = prober.make_test(messages, "PROBE_SYSTEM", "PROBE_LATE")
    prober.apply_first_fix(test, {"system_position": "first"})
    test = prober.make_test([system], "PROBE_SYSTEM")
    prober.apply_first_fix(test, {"system_needs_user": True})
    test = prober.make_test([system, question, reply], "PROBE_SYSTEM")
    prober.apply_first_fix(test, {"system_needs_final_user": True})
    # Many templates print any role. Only one that names this role has a model trained on it.
    if "developer" in source:
        test = prober.make_test([system | {"role": "developer"}, question], "PROBE_SYSTEM")
        if test(supports_developer_role=True):
            prober.capabilities = replace(prober.capabilities, supports_developer_role=True)


def _probe_tool_turns(prober: TemplateProber) -> None:
    minimal_tools = [{"type": "function", "function": {"name": PROBE_FUNCTION}}]
    test = prober.make_test([make_message("user", PROBE_QUESTION)], tools=minimal_tools)
    prober.apply_first_fix(test, {"needs_complete_tools": True})

    def renders_call_and_result(**changes: Any) -> bool:
        text = prober.render(make_tool_turn(), PROBE_TOOLS, **changes)
        is_encoded_twice = '\\"PROBE_VALUE' in text
        return "PROBE_VALUE" in text and "PROBE_RESULT0" in text and not is_encoded_twice

    other_fixes = ("needs_named_results", "needs_short_call_ids", "needs_null_content")
    fixes: list[dict[str, Any]] = [
        {"needs_object_arguments": as_object, **other_fix}
        for other_fix in ({}, *({name: True} for name in other_fixes))
        for as_object in (False, True)
    ]
    prober.apply_first_fix(renders_call_and_result, *fixes, {"needs_tool_turns_as_text": True})
    _probe_own_argument_markup(prober)
    _probe_call_ids(prober)
    _probe_missing_results(prober)

    parallel_calls = make_tool_turn(["PROBE_VALUE", "PROBE_VALUE2"])
    test = prober.make_test(parallel_calls, "PROBE_VALUE2", "PROBE_RESULT1", tools=PROBE_TOOLS)
    prober.apply_first_fix(test, {"needs_one_call_per_turn": True})

    content_and_reasoning = make_tool_turn(content="Remark.", reasoning_content="Thought.")
    test = prober.make_test(content_and_reasoning, tools=PROBE_TOOLS)
    prober.apply_first_fix(test, {"needs_content_in_reasoning": True})

    # Some templates keep this text only in a conversation's first message with calls.
    earlier_turn = [*make_tool_turn(["Other."]), make_message("assistant", "Yes.")]
    content_and_call = [*earlier_turn, *make_tool_turn(content="PROBE_REMARK")]
    prober.apply_first_fix(
        prober.make_test(content_and_call, "PROBE_REMARK", "PROBE_VALUE", tools=PROBE_TOOLS),
        {"needs_call_text_as_reasoning": True},
        {"call_opener": _find_call_opener(prober)},
    )


def _probe_own_argument_markup(prober: TemplateProber) -> None:
    """Pass arguments as an object if the template then writes them in markup of its own.

    Such a template may take a string too, but then shows the model calls that it never writes.
    """
    text = prober.render(make_tool_turn(), PROBE_TOOLS, needs_object_arguments=True)
    is_plain = re.search(r"""probe_key["']\s*:\s*["']PROBE_VALUE""", text)
    if "PROBE_VALUE" in text and not (is_plain or prober.capabilities.needs_tool_turns_as_text):
        prober.capabilities = replace(prober.capabilities, needs_object_arguments=True)


def _probe_call_ids(prober: TemplateProber) -> None:
    """Find out whether the template needs ids that contain the function's name.

    It does if a call's id is the only place for the name, or if it writes such an id for the call
    but the client's id for the result.
    """
    turn = make_tool_turn()
    text = prober.render(turn * 2, PROBE_TOOLS).partition(PROBE_QUESTION)[2]
    if turn[-1]["tool_call_id"] not in text:
        return
    if PROBE_FUNCTION not in text or f"functions.{PROBE_FUNCTION}:1" in text:
        prober.capabilities = replace(prober.capabilities, numbers_calls_within="conversation")
    elif f"functions.{PROBE_FUNCTION}:0" in text:
        prober.capabilities = replace(prober.capabilities, numbers_calls_within="message")


def _probe_missing_results(prober: TemplateProber) -> None:
    question, call, _result = make_tool_turn()
    function = {"name": "probe_unanswered", "arguments": "{}"}
    unanswered = call | {
        "tool_calls": [{"id": "unanswered", "type": "function", "function": function}]
    }
    messages = [question, unanswered, *make_tool_turn()]

    def labels_result_rightly(**changes: Any) -> bool:
        text = prober.render(messages, PROBE_TOOLS, **changes)
        return function["name"] not in text.partition("PROBE_VALUE")[2]

    prober.apply_first_fix(labels_result_rightly, {"needs_every_result": True})


def _find_call_opener(prober: TemplateProber) -> str:
    """Return the markup between the start of a reply and a call's name or arguments."""
    question, call, _result = make_tool_turn()
    with_call, with_text = (
        prober.render([question, reply], PROBE_TOOLS, add_generation_prompt=False)
        for reply in (call, make_message("assistant", "PROBE_REMARK"))
    )
    shared = os.path.commonprefix([with_call, with_text])  # noqa: RUF071 (these are not paths)
    shared = re.sub(r"<[^<>\s]*\Z", "", shared)  # The two may part ways inside a tag.
    return re.split(rf'{PROBE_FUNCTION}|{{?"?probe_key', with_call.removeprefix(shared))[0]


def _find_roles_with_parts(prober: TemplateProber) -> frozenset[str]:
    """Return the roles for which the template can render content that is a list of text parts."""
    parts = [{"type": "text", "text": "PROBE_ONE"}, {"type": "text", "text": "PROBE_TWO"}]
    question = make_message("user", PROBE_QUESTION)
    *before_result, result = make_tool_turn()
    conversations = {
        "system": [make_message("system", parts), question],
        "user": [make_message("user", parts)],
        "assistant": [question, make_message("assistant", parts), question],
        "tool": [*before_result, result | {"content": parts}],
    }

    def renders_parts(role: str) -> bool:
        text = prober.render(conversations[role], roles_with_content_parts=frozenset([role]))
        prints_raw_list = "'PROBE_ONE'" in text or '"PROBE_ONE"' in text
        return "PROBE_ONE" in text and "PROBE_TWO" in text and not prints_raw_list

    return frozenset(filter(renders_parts, conversations))
