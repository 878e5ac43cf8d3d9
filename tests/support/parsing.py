"""Runs dyn's postprocessor on model output, given as text and tokenized by the test model."""

import functools

from msgspec.structs import replace

from dyn_cli.core.request import ChatContext, Decoding, Request, Sampling, join_deltas
from dyn_cli.processing.postprocessor import default_postprocessor
from dyn_cli.processing.tokenizer.loading import load_tokenizer
from tests.support.chats import CLOCK, WEATHER, calls_of, hermes
from tests.support.models import model_dir, read_card

WEATHER_CALL = ("get_weather", {"city": "Oslo", "days": 2})
TIME_CALL = ("get_time", {})


def _spell_as_deepseek(text):
    return text.replace("<|", "<\uff5c").replace("|>", "\uff5c>").replace("~", "\u2581")


_ARGUMENTS = '{"city": "Oslo", "days": 2}'
# WEATHER_CALL, as each model writes it.
ONE_CALL = {
    "hermes": hermes("get_weather", city="Oslo", days=2),
    "qwen3_coder": "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "glm45": "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
    "mistral": f'[TOOL_CALLS][{{"name": "get_weather", "arguments": {_ARGUMENTS}}}]',
    "deepseek_v3": _spell_as_deepseek(
        "<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>get_weather\n"
        f"```json\n{_ARGUMENTS}\n```<|tool~call~end|><|tool~calls~end|>"
    ),
    "deepseek_v31": _spell_as_deepseek(
        f"<|tool~calls~begin|><|tool~call~begin|>get_weather<|tool~sep|>{_ARGUMENTS}"
        "<|tool~call~end|><|tool~calls~end|>"
    ),
    "llama3_json": f'{{"name": "get_weather", "parameters": {_ARGUMENTS}}}',
    "pythonic": '[get_weather(city="Oslo", days=2)]',
    "openai": "<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>"
    + _ARGUMENTS,
}
# TIME_CALL and then WEATHER_CALL, as each model writes them.
TWO_CALLS = {
    "hermes": f"{hermes('get_time')}\n{hermes('get_weather', city='Oslo', days=2)}",
    "qwen3_coder": "<tool_call>\n<function=get_time>\n</function>\n</tool_call>\n"
    + ONE_CALL["qwen3_coder"],
    "glm45": "<tool_call>get_time</tool_call>" + ONE_CALL["glm45"],
    "mistral": '[TOOL_CALLS]get_time[ARGS]{}[TOOL_CALLS]get_weather{"city": "Oslo", "days": 2}',
    "deepseek_v3": _spell_as_deepseek(
        "<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>get_time\n```json\n{}\n```"
        "<|tool~call~end|>\n<|tool~call~begin|>function<|tool~sep|>get_weather\n```json\n"
        '{"city": "Oslo", "days": 2}\n```<|tool~call~end|><|tool~calls~end|>'
    ),
    "deepseek_v31": _spell_as_deepseek(
        "<|tool~calls~begin|><|tool~call~begin|>get_time<|tool~sep|>{}<|tool~call~end|>"
        '<|tool~call~begin|>get_weather<|tool~sep|>{"city": "Oslo", "days": 2}<|tool~call~end|>'
        "<|tool~calls~end|>"
    ),
    "llama3_json": '<|python_tag|>{"name": "get_time", "parameters": {}}; '
    + ONE_CALL["llama3_json"],
    "pythonic": "<|python_start|>[get_time(), get_weather(city='Oslo', days=2)]<|python_end|>",
    "openai": "<|end|><|start|>assistant to=functions.get_time<|channel|>commentary<|message|>{}"
    "<|call|><|start|>assistant" + ONE_CALL["openai"],
}


class ParserHarness:
    """dyn's postprocessor, with one tool-call format and one reasoning format."""

    def __init__(self, card, tool_parser=None, reasoning_parser=None):
        self._tokenizer = load_tokenizer(card)
        card = replace(card, tool_parser=tool_parser, reasoning_parser=reasoning_parser)
        self._postprocessor = default_postprocessor(card)

    def encode(self, text):
        return self._tokenizer.encode(text).ids

    def begin(self, *, prompt="Hi", tools=(WEATHER, CLOCK), **decoding):
        request = Request(
            id="r",
            token_ids=self.encode(prompt),
            sampling=Sampling(max_tokens=9999),
            decoding=Decoding(**decoding),
            chat=ChatContext(tools=list(tools)),
        )
        return self._postprocessor.begin(request)

    def run_steps(self, steps, *, finish="stop", **options):
        """Push each list of token ids as one engine step, and return all the deltas in order."""
        stream, deltas = self.begin(**options), []
        for n, token_ids in enumerate(steps, 1):
            deltas += stream.push_ordered(token_ids, finish if n == len(steps) else None)
            if deltas[-1].finish:
                break
        return deltas

    def stream(self, text, **options):
        """Return the deltas of `text`, generated one token at a time."""
        return self.run_steps([[n] for n in self.encode(text)] or [[]], **options)

    def parse(self, text, *, finish="stop", **options):
        """Return the output of `text` as one step, and check that streaming gives the same."""
        output = join_deltas([self.begin(**options).push(self.encode(text), finish)])
        assert join_deltas(self.stream(text, finish=finish, **options)) == output
        return output


@functools.cache
def _get_card():
    return read_card(model_dir())


@functools.cache
def get_harness(tool_parser=None, reasoning_parser=None):
    return ParserHarness(_get_card(), tool_parser, reasoning_parser)


def summarize(output):
    return output.reasoning, output.content, calls_of(output), output.finish


def list_in_order(deltas):
    """Return the output as (kind, text) pairs, one for each stretch of reasoning, text or call.

    This fails if a delta mixes kinds, because their order would then be unknown.
    """
    stretches = []
    for delta in deltas:
        assert sum(map(bool, (delta.reasoning, delta.content, delta.tool_calls))) <= 1
        pieces = [("reasoning", delta.reasoning), ("content", delta.content)]
        pieces += [(f"call {c.index}", (c.name or "") + c.arguments) for c in delta.tool_calls]
        for kind, text in pieces:
            if text and stretches and stretches[-1][0] == kind:
                stretches[-1] = (kind, stretches[-1][1] + text)
            elif text:
                stretches.append((kind, text))
    return stretches
