"""The output formats of the public chat templates, and a few that those lack."""

import functools

import pytest

from benchmarks.support.template_replies import TemplateReader
from tests.support.data import data_file


def build_template(call, *, before_calls="", after_calls="", content="{{ message.content }}"):
    """Return a ChatML template whose `call` writes the function `f` of each tool call."""
    return (
        "{{ tools | tojson }}{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.reasoning_content %}<muse>{{ message.reasoning_content }}</muse>{% endif %}"
        f"{{% if message.content %}}{content}{{% endif %}}"
        f"{{% if message.tool_calls %}}{before_calls}{{% for call in message.tool_calls %}}"
        f"{{% set f = call.function %}}{call}{{% endfor %}}{after_calls}{{% endif %}}<EOS>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


_EACH = "{% for key, value in f.arguments.items() %}"
_TEXT_OR_JSON = "{{ value if value is string else value | tojson }}"
INVENTED_TEMPLATES = {
    "ids and wrapped content": build_template(
        "<|do|>{{ call.id }}<|fn|>{{ f.name }}<|with|>{{ f.arguments | tojson }}<|done|>",
        content="<|say|>{{ message.content }}<|said|>",
    ),
    "attributes": build_template(
        '<use tool="{{ f.name }}"' + _EACH + ' {{ key }}="{{ (' + _TEXT_OR_JSON[2:-2] + ') | e }}"'
        "{% endfor %}/>\n"
    ),
    "cdata": build_template(
        '<fn name="{{ f.name }}">' + _EACH + '<p name="{{ key }}">'
        "{% if value is string and '<' in value %}<![CDATA[{{ value }}]]>"
        "{% else %}" + _TEXT_OR_JSON + "{% endif %}</p>{% endfor %}</fn>"
    ),
    "tags named after keys": build_template(
        "\n<{{ f.name }}>" + _EACH + "\n<{{ key }}>" + _TEXT_OR_JSON + "</{{ key }}>{% endfor %}"
        "\n</{{ f.name }}>",
        before_calls="<tools>",
        after_calls="\n</tools>",
    ),
    "lines": build_template(
        "\nAction: {{ f.name }}\nAction Input: {{ f.arguments | tojson }}",
    ),
}


@functools.cache
def get_reader(name):
    """Return the reader of an invented template, or of one in more-chat-templates."""
    source = INVENTED_TEMPLATES.get(name)
    return TemplateReader(
        source or data_file(f"more-chat-templates/{name}.jinja").read_text("utf-8")
    )


# One template for each kind of markup.
TAGGED_FORMATS = [
    *("ByteDance-Seed-OSS", "GLM-4.7-Flash", "MiniMax-M2", "MiniMax-M3", "Qwen3-Coder"),
    *("deepseek-ai-DeepSeek-V3.2", "google-gemma-4-31B-it", "LFM2.5-8B-A1B"),
    *("attributes", "cdata", "tags named after keys"),
]
JSON_FORMATS = [
    *("CohereForAI-c4ai-command-r-plus-tool_use", "CohereForAI-c4ai-command-r7b-12-2024-tool_use"),
    *("Kimi-K2-Thinking", "Mistral-Small-3.2-24B-Instruct-2506", "Qwen-Qwen3-0.6B"),
    *("fireworks-ai-llama-3-firefunction-v2", "meetkai-functionary-medium-v3.2"),
    *("unsloth-Apriel-1.5", "ids and wrapped content", "lines"),
]
every_format = pytest.mark.parametrize("name", TAGGED_FORMATS + JSON_FORMATS)
