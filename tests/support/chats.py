"""Conversations as clients send them, and model outputs as tokens."""

import json

from msgspec.structs import replace

from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.request import ChatContext, Decoding, Request, Sampling, join_deltas
from dyn_cli.frontend.protocols.common.fields import FieldValidator
from dyn_cli.frontend.protocols.openai.request import parse_tokenize_request
from dyn_cli.processing.postprocessor import default_postprocessor
from dyn_cli.processing.tokenizer.loading import load_tokenizer

# Hermes' tool-call format, with a thinking block that `enable_thinking: false` closes at once.
TOOL_TEMPLATE = """\
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
# The test model never reasons by itself, so with `ponder` this template opens the block for it.
PONDERING_TEMPLATE = TOOL_TEMPLATE + "{% if ponder %}<think>{% endif %}"


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


def typed(kind):
    return {"type": kind, "description": "A value."}


WEATHER = tool("get_weather", city=typed("string"), days=typed("integer"))
CLOCK = tool("get_time")


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments, call_id="abcDEF123"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def hermes(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def script(reply, **options):
    """Return the request field that dictates a `sim` worker's reply."""
    return {"dyn": {"sim": {"reply": reply, **options}}}


def calls_of(delta):
    return [(call.name, json.loads(call.arguments)) for call in delta.tool_calls]


class Parsing:
    """Runs dyn's postprocessor on the test model's real tokens."""

    def __init__(self, card, tools=None, reasoning=None):
        self.tokenizer = load_tokenizer(card)
        card = replace(card, tool_parser=tools, reasoning_parser=reasoning)
        self._postprocessor = default_postprocessor(card)

    def ids(self, text):
        return self.tokenizer.encode(text).ids

    def deltas(self, chunks, *, prompt="Hi", tools=(WEATHER, CLOCK), finish="stop", **decoding):
        request = Request(
            id="r",
            token_ids=self.ids(prompt),
            sampling=Sampling(max_tokens=9999),
            decoding=Decoding(**decoding),
            chat=ChatContext(tools=list(tools)),
        )
        stream = self._postprocessor.begin(request)
        for n, chunk in enumerate(chunks, 1):
            delta = stream.push(chunk, finish if n == len(chunks) else None)
            yield delta
            if delta.finish:
                return

    def streamed(self, text, **options):
        return list(self.deltas([[n] for n in self.ids(text)] or [[]], **options))

    def __call__(self, text, **options):
        """Parse `text` as one chunk, and check that parsing it token by token gives the same."""
        whole = join_deltas(list(self.deltas([self.ids(text)], **options)))
        assert join_deltas(self.streamed(text, **options)) == whole
        return whole


API_SETTINGS = resolve_settings([], {}).api


def parse_chat(**fields):
    """Return the `Chat` that the frontend makes of a chat completion request with these fields."""
    return parse_tokenize_request(fields, FieldValidator(strict=True), API_SETTINGS)[1]
