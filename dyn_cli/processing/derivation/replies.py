"""Renders an assistant's replies with a chat template, and cuts out the model's own text."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from dyn_cli.processing.chat.capabilities import PROBE_QUESTION, TemplateProber, make_message
from dyn_cli.processing.chat.renderer import ChatRenderer, ChatTemplate
from dyn_cli.processing.chat.tool_schemas import Tool, iter_simpler_tools
from dyn_cli.processing.derivation.gaps import (
    find_common_suffix,
    find_prefix_ignoring_space,
    remove_leading,
)
from dyn_cli.processing.parsers.markup import compile_markup, get_trailing_space, is_tag
from dyn_cli.processing.parsers.schema_types import JSON_TYPES
from dyn_cli.processing.parsers.writing import Call

THOUGHT, TEXT = "PROBE_THOUGHT", "PROBE_TEXT"
FIRST_NAME, SECOND_NAME = "probe_first", "probe_second"
ID_PREFIX = "PROBEID0"  # With one more digit, an id has the nine characters that Mistral demands.
_MAX_END_OF_TURN_CHARS = 100


class Reply(NamedTuple):
    """What an assistant's message says."""

    reasoning: str = ""
    content: str = ""
    calls: Sequence[Call] = ()


def build_tools(calls: Sequence[Call]) -> list[Tool]:
    """Return tools whose schemas have the keys and types of all these calls' arguments."""
    arguments: dict[str, dict[str, Any]] = {}
    for name, values in calls:
        arguments.setdefault(name, {}).update(values)
    functions = (
        {"name": name, "description": "A probe.", "parameters": _build_schema(values)}
        for name, values in arguments.items()
    )
    return [{"type": "function", "function": function} for function in functions]


def _build_schema(value: object) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": JSON_TYPES[type(value)], "description": "A value."}
    if isinstance(value, dict):
        properties = {key: _build_schema(item) for key, item in value.items()}
        return schema | {"properties": properties, "required": []}
    return schema | {"items": _build_schema(value[0])} if isinstance(value, list) else schema


class ReplyRenderer:
    """Shows what a model writes for a reply, according to its chat template."""

    def __init__(
        self,
        renderer: ChatRenderer,
        template: ChatTemplate,
        tools: Sequence[Tool],
        stop_tokens: Collection[str],
    ) -> None:
        """`tools` are offered in every prompt. `stop_tokens` may lack the template's own."""
        # These workarounds move text to where the model would not write it.
        capabilities = replace(
            template.capabilities,
            call_opener=None,
            needs_one_call_per_turn=False,
            needs_content_in_reasoning=False,
            needs_call_text_as_reasoning=False,
        )

        def build_prober(*, thinks: bool) -> TemplateProber:
            switches = dict.fromkeys(("enable_thinking", "thinking"), thinks)
            return TemplateProber(renderer.bind_variables(template, switches), capabilities)

        self.writes_calls = not capabilities.needs_tool_turns_as_text
        self._prober = build_prober(thinks=True)
        self._tools = self._choose_tools(tools)
        self.prompt = self._render_after_question(self._prober, None)
        """The part of the prompt after the user's question, with thinking turned on."""
        self.prompt_without_thinking = self._render_after_question(build_prober(thinks=False), None)
        self.header = self._find_header()
        """The part of `prompt` that the template also writes before every earlier reply."""
        self._trailer = self._find_trailer()
        self._stop_tokens = set(filter(None, stop_tokens))
        self._guessed_stop = self._guess_stop_token()

    def render(self, reply: Reply) -> str:
        """Return the text from the end of `header` up to the stop token, or "" if it fails."""
        text = remove_leading(self._render_after_question(self._prober, reply), self.header) or ""
        text = text.removeprefix(get_trailing_space(self.header))
        text = text.removesuffix(find_common_suffix(text, self._trailer))
        for stop in self._stop_tokens:
            text = text.partition(stop)[0]
        if self._guessed_stop and text.rstrip().endswith(self._guessed_stop):
            return text.rstrip().removesuffix(self._guessed_stop)
        return text

    def _choose_tools(self, tools: Sequence[Tool]) -> list[Tool]:
        """Return each tool in the first form that the template takes."""
        question = [make_message("user", PROBE_QUESTION)]
        if self._prober.render(question, tools):
            return list(tools)
        forms = ([tool, *iter_simpler_tools(tool)] for tool in tools)
        return [next((t for t in f if self._prober.render(question, [t])), f[0]) for f in forms]

    def _render_after_question(self, prober: TemplateProber, reply: Reply | None) -> str:
        messages = [make_message("user", PROBE_QUESTION)]
        if reply is None:
            return prober.render(messages, self._tools).rpartition(PROBE_QUESTION)[2]
        if reply.calls and not self.writes_calls:
            return ""
        messages.append(_build_message(reply))
        render = partial(prober.render, messages, self._tools, add_generation_prompt=False)
        texts = [render()]
        if reply.calls and not reply.content:
            # Some templates write markup for empty content, and others print null content.
            texts.append(render(needs_null_content=True))
        turns = [text.rpartition(PROBE_QUESTION)[2] for text in texts if text] or [""]
        return min(turns, key=lambda turn: (-sum(n in turn for n, _ in reply.calls), len(turn)))

    def _find_header(self) -> str:
        calls: list[Call] = [(self._tools[0]["function"]["name"], {})] if self._tools else []
        replies = [Reply(thought, TEXT) for thought in ("", THOUGHT)]
        replies += [Reply(thought, "", calls) for thought in ("", THOUGHT) if calls]
        turns = list(filter(None, (self._render_after_question(self._prober, r) for r in replies)))
        shared = find_prefix_ignoring_space(self.prompt, *turns)
        if not turns or shared.strip() == self.prompt.strip():
            return self.prompt
        # The prompt may have instructions that earlier turns lack, and then end as they do.
        before, found, _ = find_prefix_ignoring_space(*turns).rpartition(
            compile_markup(self.prompt)[-1]
        )
        return max(shared, before + found, key=lambda header: len(compile_markup(header)))

    def _find_trailer(self) -> str:
        """Return what the template adds to any conversation: instructions, or a new turn."""
        question = [make_message("user", PROBE_QUESTION)]
        alone = self._prober.render(question, self._tools, add_generation_prompt=False)
        ending = alone.rpartition(PROBE_QUESTION)[2]
        begins_turn = self.header.strip() and ending.rstrip().endswith(self.header.rstrip())
        return ending if begins_turn or len(ending) > _MAX_END_OF_TURN_CHARS else ""

    def _guess_stop_token(self) -> str:
        """Return the last tag of a reply, if none of the known stop tokens ends the reply."""
        ending = self._render_after_question(self._prober, Reply(content=TEXT)).partition(TEXT)[2]
        is_cut = find_common_suffix(ending, self._trailer).strip()
        if is_cut or any(stop in ending for stop in self._stop_tokens):
            return ""
        return "".join(filter(is_tag, compile_markup(ending)[-1:]))


def _build_message(reply: Reply) -> dict[str, Any]:
    message = make_message("assistant", reply.content)
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["tool_calls"] = [
            {
                "id": f"{ID_PREFIX}{n}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
            }
            for n, (name, arguments) in enumerate(reply.calls)
        ]
    return message
