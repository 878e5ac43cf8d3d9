"""Renders replies with transformers' Jinja, and reads them back with dyn's postprocessor.

The rendering shares no code with dyn's derivation, so it can serve as the reference for it.
"""

import itertools
import json
import os.path
import re
from collections.abc import Iterator
from contextlib import suppress
from random import Random
from typing import Any, NamedTuple

from msgspec.structs import replace
from transformers.utils.chat_template_utils import render_jinja_template

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.output_format import OutputFormat
from dyn_cli.core.request import ChatContext, Request, Sampling, join_deltas
from dyn_cli.processing.chat.renderer import ChatRenderer
from dyn_cli.processing.chat.template import compile_template
from dyn_cli.processing.derivation.selection import detect_format
from dyn_cli.processing.postprocessor import ParsingPostprocessor

# A template does not say which of its tags are stop tokens, so these are the usual ones.
_STOP_TOKEN = re.compile(
    r"""<EOS> | </s> | <(end_of_turn|end_of_sentence|seed:eos|sep|SPECIAL_12|turn\|)> | \[e~\[
    | <\|(im_end|eot_id|eom_id|eot|end_of_text|endoftext|END_OF_TURN_TOKEN|call|calls|return)\|>
    | <\|(end_of_msg|ifm\|im_end|content_model_end_sampling|role_end|tool_response)\|?>
    | <\|(observation|user|eos)\|>
    | <\uff5c(end.of.sentence|hy_eos[^>]*)\uff5c> | <\|START_OF_TURN_TOKEN\|>
    | (<\|(end|message_sep)\|>|</assistant>)(?=\s*(<EOS>|<\|assistant\|>)?\Z)""",
    re.VERBOSE,
)
_SPECIAL_TOKENS = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
_VARIABLES = {
    **_SPECIAL_TOKENS,
    "enable_thinking": True,
    "thinking": True,
    "functions": "[]",
    "datetime": "Today",
}
_PARAMETERS = {
    "search.web-v2": {"query": "string", "limit": "integer", "safe": "boolean", "sites": "array"},
    "edit_file": {"path": "string", "text": "string", "ratio": "number", "range": "object"},
    "ping": {},
}
_WORDS = ["Oslo", "007", "true", "a < b", "\u96ea\U0001f98a", "x,y", "[1]", "{k}", "f(a)", "1.5"]
_HARD_WORDS = ['say "hi"', "it's", "one\ntwo", "\n    pass", "</b>", "a & b"]


class Reply(NamedTuple):
    """What an assistant's message says."""

    reasoning: str
    content: str
    calls: list[tuple[str, dict[str, Any]]]


def _build_tool(name: str, types: dict[str, str]) -> dict[str, Any]:
    details: dict[str, dict[str, Any]] = {
        "array": {"items": {"type": "string"}},
        "object": {"additionalProperties": {"type": "integer"}},
    }
    properties = {
        key: {"type": kind, "description": "A value.", **details.get(kind, {})}
        for key, kind in types.items()
    }
    parameters = {"type": "object", "properties": properties, "required": []}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = list(itertools.starmap(_build_tool, _PARAMETERS.items()))


def make_random_reply(random: Random, *, is_hard: bool = True) -> Reply:
    """Return a reply with up to three calls. A hard one has quotes and line breaks in strings."""

    def make_value(kind: str) -> object:
        words = random.choices(_WORDS + _HARD_WORDS * is_hard, k=random.randint(1, 3))
        return {
            "string": " ".join(words).strip(),
            "integer": random.randint(-5, 5000),
            "number": random.choice([0.25, -1.5]),
            "boolean": random.random() < 0.5,
            "array": [word.strip() for word in words],
            "object": {"line": random.randint(3, 99)},
        }[kind]

    calls = [
        (name, {key: make_value(kind) for key, kind in types.items() if random.random() < 0.7})
        for name, types in random.choices(list(_PARAMETERS.items()), k=random.randint(0, 3))
    ]
    content = "Let me see: 1 < 2." if random.random() < 0.5 or not calls else ""
    return Reply(random.choice(["", "Which [tool] fits?"]), content, calls)


class TemplateReader:
    """One chat template, with the parsers that dyn chooses for it."""

    def __init__(self, source: str) -> None:
        card = ModelCard(
            names=("model",),
            model_dir="",
            tokenizer_dir="",
            tokenizer_digest="",
            chat_templates={"default": source},
            template_kwargs={},
            special_tokens=_SPECIAL_TOKENS,
            eos_token_ids=(),
            context_length=None,
            default_sampling={},
        )
        renderer = ChatRenderer(card, compile_template)
        assert renderer.tool_template
        self.detected = detect_format(renderer, renderer.tool_template, ["<EOS>"], OutputFormat())
        self.card = replace(
            card,
            tool_parser=self.detected.tool_parser,
            reasoning_parser=self.detected.reasoning_parser,
            output_format=self.detected.markup,
        )
        self._source = source
        self._render_with_dyn = renderer.tool_template.compiled
        # Each character is a token, so a step may end anywhere.
        self._postprocessor = ParsingPostprocessor(
            self.card, lambda ids: "".join(map(chr, ids)), {}
        )

    @property
    def writes_calls(self) -> bool:
        return self.render(Reply("", "", [("edit_file", {"path": "Oslo"})])) is not None

    def render(self, reply: Reply) -> tuple[str, str, Reply] | None:
        """Return the prompt, the model's text, and those parts of `reply` that the text has.

        Return None if the template does not write this reply's calls.
        """
        question = {"role": "user", "content": "QUESTION"}
        prompt = self._render([question], add_generation_prompt=True).rpartition("QUESTION")[2]
        for message in _iter_message_forms(reply):
            whole = self._render([question, message]).rpartition("QUESTION")[2]
            start = _find_start_of_reply(prompt, whole)
            text = _STOP_TOKEN.split(whole[start:])[0]
            is_garbled = re.search(
                r'\\"(query|path|text|limit|safe|sites|ratio|range)\\"|None\b', text
            )
            words = [word for name, arguments in reply.calls for word in (name, *arguments)]
            if whole and not is_garbled and all(text.count(w) >= words.count(w) for w in words):
                reasoning, content = (part if part in text else "" for part in reply[:2])
                # The prompt may open the reasoning with words that earlier turns lack.
                is_opened = reasoning and text.lstrip().startswith(reasoning)
                before = prompt if is_opened and "<" not in prompt[start:] else whole[:start]
                return before, text, Reply(reasoning, content, reply.calls)
        return None

    def read(self, prompt: str, text: str, step_sizes: Iterator[int]) -> Reply | None:
        """Return what dyn reads from the text, or None if a call's arguments are not JSON."""
        request = Request(
            id="r",
            token_ids=list(map(ord, prompt)),
            sampling=Sampling(max_tokens=len(text) + 1),
            chat=ChatContext(tools=TOOLS),
        )
        stream, deltas, position = self._postprocessor.begin(request), [], 0
        while position < len(text):
            step = text[position : position + next(step_sizes)]
            deltas += stream.push_ordered(list(map(ord, step)), None)
            position += len(step)
        output = join_deltas([*deltas, *stream.push_ordered([], "stop")])
        if output.tool_calls and output.finish != "tool_calls":
            return None
        calls = [(call.name or "", json.loads(call.arguments)) for call in output.tool_calls]
        return Reply(output.reasoning, output.content.strip(), calls)

    def find_misread_reply(self, random: Random, count: int, *, is_hard: bool = True) -> str | None:
        """Describe the first of `count` random replies that does not come back exactly."""
        for _ in range(count):
            rendered = self.render(make_random_reply(random, is_hard=is_hard))
            if rendered is None:
                continue
            prompt, text, expected = rendered
            for sizes in ([1], [len(text)], [random.randint(1, 12) for _ in range(7)]):
                found = self.read(prompt, text, itertools.cycle(sizes))
                if not _is_match(found, expected):
                    return f"{text!r} gave {found}, not {expected}"
        return None

    def _render(
        self, messages: list[dict[str, Any]], *, add_generation_prompt: bool = False
    ) -> str:
        variables = {"tools": TOOLS, "add_generation_prompt": add_generation_prompt, **_VARIABLES}
        with suppress(Exception):  # A template is a program, and can fail in any way.
            (text,), _ = render_jinja_template([messages], chat_template=self._source, **variables)
            return str(text)
        with suppress(InvalidRequest):  # transformers' sandbox lets no template modify a list.
            return self._render_with_dyn({"messages": messages, **variables})
        return ""


def _is_match(found: Reply | None, expected: Reply) -> bool:
    if (
        found
        and expected.content
        and not expected.reasoning
        and found.reasoning == expected.content
    ):
        # The template shows this text inside a reasoning block.
        return found.calls == expected.calls and bool(found.content or found.calls)
    return found == expected


def _iter_message_forms(reply: Reply) -> Iterator[dict[str, Any]]:
    """Yield the reply as a message, in each of the forms that some template demands."""
    reasoning = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reply.reasoning)
    for encode, content in itertools.product(
        (dict, json.dumps), (reply.content, reply.content or None)
    ):
        calls = [
            {
                "id": f"functions.{name}:{n}",
                "type": "function",
                "function": {"name": name, "arguments": encode(arguments)},
            }
            for n, (name, arguments) in enumerate(reply.calls)
        ]
        short = [call | {"id": f"abcdefgh{n}"} for n, call in enumerate(calls)]
        for variant, fields in itertools.product(
            (short, calls), (reasoning if reply.reasoning else {}, reasoning)
        ):
            message = {"role": "assistant", "content": content, **fields}
            yield message | {"tool_calls": variant} if variant else message


def _find_start_of_reply(prompt: str, whole: str) -> int:
    """Return where the rendered turn leaves the prompt, or the tag in which that happens."""
    shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071 (these are not paths)
    if shared == prompt:
        return len(shared)
    # Some templates indent earlier turns differently, and begin them as the prompt does otherwise.
    for beginning in (prompt, re.sub(r"<[^<>]+>\s*\Z", "", prompt)):
        loose = re.match(
            r"\s*" + r"\s*".join(map(re.escape, "".join(beginning.split()))) + r"\s*", whole
        )
        if loose and loose.end() > len(shared) and beginning.strip():
            return loose.end()
    last_tag = re.search(r"<[^<>]+>\s*\Z", prompt)
    if len(prompt) - len(shared) > 100 and last_tag and last_tag[0] in whole:
        return whole.index(last_tag[0]) + len(last_tag[0])  # Only the prompt has instructions.
    return len(re.sub(r"<[^<>\s]*\Z", "", shared))
