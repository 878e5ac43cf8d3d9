"""Conversations as clients send them, and model outputs as tokens."""

import json

from dyn_cli.config.resolution import resolve_settings
from dyn_cli.frontend.protocols.common.fields import FieldValidator
from dyn_cli.frontend.protocols.openai.request import parse_tokenize_request
from dyn_cli.frontend.protocols.responses.request import parse_responses_request, read_input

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


API_SETTINGS = resolve_settings([], {}).api


def parse_chat(**fields):
    """Return the `Chat` that the frontend makes of a chat completion request with these fields."""
    return parse_tokenize_request(fields, FieldValidator(strict=True), API_SETTINGS)[1]


def parse_unstored_response(fields, validator, settings):
    """Parse a body of /v1/responses that refers to no stored response."""
    return parse_responses_request(fields, validator, settings, read_input(fields)[1])
