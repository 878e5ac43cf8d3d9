"""Conversations and model outputs on which two processors can be compared."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Chat, Postprocessor, Preprocessor, Text
from dyn_cli.core.request import ChatContext, Decoding, Request, Sampling, join_deltas
from dyn_cli.processing.chat.capabilities import say
from dyn_cli.processing.parsers.formats import get_reasoning_format, get_tool_format
from dyn_cli.processing.parsers.reasoning import HarmonyFormat, ThinkTagFormat

_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The forecast, for x<y & it's é.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Where."},
                "days": {"type": "integer", "description": "How far ahead."},
            },
            "required": ["city"],
        },
    },
}
_CALL = {
    "id": "abcDEF123",
    "type": "function",
    "function": {"name": "get_weather", "arguments": '{"city": "Oslo", "days": 2}'},
}
_QUESTION = say("user", "What is the weather in Oslo?")
_AWKWARD = "a 雪b🦊🦊 naïve café\n\tif x:\n        return 3.14  # it's 2024 , isn't it ?"


class ModelOutput(Struct, frozen=True, tag="Reply"):
    """What a model might write, as the tokens that both postprocessors get."""

    request: Request
    token_ids: list[int]


class ParityCase(Struct, frozen=True):
    name: str
    given: Chat | Text | ModelOutput


def build_prompt_cases(card: ModelCard) -> list[ParityCase]:
    return [ParityCase(name, source) for name, source in _prompts(card)]


def build_output_cases(card: ModelCard, tokenizing: Preprocessor) -> list[ParityCase]:
    return [ParityCase(name, reply) for name, reply in _replies(card, tokenizing)]


def run_parity_case(trial: ParityCase, pre: Preprocessor, post: Postprocessor) -> dict[str, Any]:
    """What a client or the model would get. Two outcomes agree if they are equal."""
    try:
        if isinstance(trial.given, ModelOutput):
            return _parse(trial.given, post)
        token_ids = pre.encode(trial.given).token_ids
        return {"text": pre.decode(token_ids), "token_ids": list(token_ids)}
    except InvalidRequest as error:
        return {"refused": str(error)}
    except Exception as error:  # a crash is a finding too
        return {"crashed": f"{type(error).__name__}: {error}"}


def _prompts(card: ModelCard) -> Iterator[tuple[str, Chat | Text]]:
    yield "plain text", Text("Once upon a time")
    yield "awkward text", Text(_AWKWARD)
    if not card.chat_templates:
        return
    system, answer = say("system", "Be brief."), say("assistant", "Cold.")
    parts = [{"type": "text", "text": "alpha"}, {"type": "text", "text": "beta"}]
    yield "one turn", Chat(messages=[_QUESTION])
    yield "system message", Chat(messages=[system, _QUESTION])
    yield "several turns", Chat(messages=[system, _QUESTION, answer, say("user", _AWKWARD)])
    yield "text parts", Chat(messages=[say("user", parts)])
    continued = Chat(
        messages=[_QUESTION, answer], add_generation_prompt=False, continue_final_message=True
    )
    yield "continued message", continued
    if card.reasoning_parser:
        yield "thinking off", Chat(messages=[_QUESTION], template_kwargs={"enable_thinking": False})
        thought = answer | {"reasoning_content": "It is winter."}
        yield "earlier reasoning", Chat(messages=[_QUESTION, thought, _QUESTION])
    if card.tool_parser:
        call = say("assistant", "", tool_calls=[_CALL])
        result = say("tool", "Snow.", tool_call_id=_CALL["id"])
        yield "tools offered", Chat(messages=[_QUESTION], tools=[_TOOL])
        yield "tool result", Chat(messages=[_QUESTION, call, result], tools=[_TOOL])


def _replies(card: ModelCard, pre: Preprocessor) -> Iterator[tuple[str, ModelOutput]]:
    def reply(text: str, chat: Chat | None = None, stop: tuple[str, ...] = ()) -> ModelOutput:
        context = None
        if chat is not None:
            context = ChatContext(tools=chat.tools, template_kwargs=card.template_kwargs)
        request = Request(
            id="check",
            token_ids=pre.encode(chat or Text("Hello")).token_ids,
            sampling=Sampling(max_tokens=4096),
            decoding=Decoding(stop=stop),
            chat=context,
        )
        return ModelOutput(request, pre.encode(Text(text, add_special_tokens=False)).token_ids)

    yield "split characters", reply(_AWKWARD)
    yield "stop string", reply("Go on. THE END. More.", stop=("THE END",))
    with suppress(InvalidRequest):  # the model cannot chat, which the prompts have shown
        plain, with_tools = Chat(messages=[_QUESTION]), Chat(messages=[_QUESTION], tools=[_TOOL])
        think, final = _thinker(card, lambda chat: pre.decode(pre.encode(chat).token_ids))
        yield "chat answer", reply(f"{think(plain)}{final}It is cold.", plain)
        if fmt := get_tool_format(card.tool_parser):
            yield "tool call", reply(think(with_tools) + fmt.example, with_tools)
            digits = fmt.example.replace("Oslo", "007")
            yield "string of digits", reply(think(with_tools) + digits, with_tools)
            yield "no tool call", reply(f"{think(with_tools)}{final}No {{need}}.", with_tools)


def _thinker(
    card: ModelCard, prompt_of: Callable[[Chat], str]
) -> tuple[Callable[[Chat], str], str]:
    """How this model's replies begin, and what comes before their content."""
    match get_reasoning_format(card.reasoning_parser):
        case ThinkTagFormat() as block:

            def think(chat: Chat) -> str:
                prompt = prompt_of(chat).rstrip()
                opening = "" if prompt.endswith(block.open) else f"{block.open}\n"
                return "" if prompt.endswith(block.close) else f"{opening}Hm.\n{block.close}\n\n"

            return think, ""
        case HarmonyFormat() as channels:
            thought = f"{channels.open}Hm.{channels.close}{channels.next_message}"
            return lambda _: thought, f"{channels.final_channel}<|message|>"
    return lambda _: "", ""


def _parse(reply: ModelOutput, post: Postprocessor) -> dict[str, Any]:
    answer, deltas = post.begin(reply.request), []
    for used, token_id in enumerate(reply.token_ids, 1):
        deltas.append(answer.push([token_id], "stop" if used == len(reply.token_ids) else None))
        if deltas[-1].finish:
            break
    whole = join_deltas(deltas)
    # Parsers differ in the space that they leave around markup, and in JSON's spacing.
    return {
        "reasoning": whole.reasoning.strip(),
        "content": whole.content.strip() if reply.request.chat else whole.content,
        "tool_calls": [f"{call.name}({_canonical(call.arguments)})" for call in whole.tool_calls],
        "finish_reason": whole.finish,
    }


def _canonical(arguments: str) -> str:
    try:
        return json.dumps(json.loads(arguments), ensure_ascii=False)
    except ValueError:
        return arguments
