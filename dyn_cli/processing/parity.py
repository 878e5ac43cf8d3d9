"""The test cases of `dyn check`, which compares dyn's pre- and postprocessor with an engine's."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Chat, Postprocessor, Preprocessor, Text
from dyn_cli.core.request import ChatContext, Decoding, Request, Sampling, join_deltas
from dyn_cli.processing.chat.capabilities import make_message
from dyn_cli.processing.parsers.formats import (
    resolve_reasoning_format,
    resolve_tool_format,
    write_example_call,
)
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
_QUESTION = make_message("user", "What is the weather in Oslo?")
_AWKWARD_TEXT = "a 雪b🦊🦊 naïve café\n\tif x:\n        return 3.14  # it's 2024 , isn't it ?"


class ModelOutput(Struct, frozen=True, tag="Reply"):
    """Text that a model might generate for a request, as the tokens that a postprocessor gets."""

    request: Request
    token_ids: list[int]


class ParityCase(Struct, frozen=True):
    """One named input: a `Chat` or `Text` to preprocess, or a `ModelOutput` to postprocess."""

    name: str
    source: Chat | Text | ModelOutput


def build_prompt_cases(card: ModelCard) -> list[ParityCase]:
    """Return the cases for preprocessors, leaving out features that the model does not have."""
    return [ParityCase(name, source) for name, source in _iter_prompts(card)]


def build_output_cases(card: ModelCard, preprocessor: Preprocessor) -> list[ParityCase]:
    """Return the cases for postprocessors. `preprocessor` tokenizes them, once for both sides."""
    return [ParityCase(name, output) for name, output in _iter_outputs(card, preprocessor)]


def run_parity_case(
    case: ParityCase, preprocessor: Preprocessor, postprocessor: Postprocessor
) -> dict[str, Any]:
    """Return the case's outcome as JSON: what the model or the client would get, or the error."""
    try:
        if isinstance(case.source, ModelOutput):
            return _postprocess(case.source, postprocessor)
        token_ids = preprocessor.encode(case.source).token_ids
        return {"text": preprocessor.decode(token_ids), "token_ids": list(token_ids)}
    except InvalidRequest as error:
        return {"refused": str(error)}
    except Exception as error:  # A crash is a result to report, like any other.
        return {"crashed": f"{type(error).__name__}: {error}"}


def _iter_prompts(card: ModelCard) -> Iterator[tuple[str, Chat | Text]]:
    yield "plain text", Text("Once upon a time")
    yield "awkward text", Text(_AWKWARD_TEXT)
    if not card.chat_templates:
        return
    system, reply = make_message("system", "Be brief."), make_message("assistant", "Cold.")
    awkward = make_message("user", _AWKWARD_TEXT)
    parts = [{"type": "text", "text": "alpha"}, {"type": "text", "text": "beta"}]
    yield "one turn", Chat(messages=[_QUESTION])
    yield "system message", Chat(messages=[system, _QUESTION])
    yield "several turns", Chat(messages=[system, _QUESTION, reply, awkward])
    yield "text parts", Chat(messages=[make_message("user", parts)])
    continued = Chat(
        messages=[_QUESTION, reply], add_generation_prompt=False, continue_final_message=True
    )
    yield "continued message", continued
    if card.reasoning_parser:
        yield "thinking off", Chat(messages=[_QUESTION], template_kwargs={"enable_thinking": False})
        reasoned_reply = reply | {"reasoning_content": "It is winter."}
        yield "earlier reasoning", Chat(messages=[_QUESTION, reasoned_reply, _QUESTION])
    if card.tool_parser:
        call = make_message("assistant", "", tool_calls=[_CALL])
        result = make_message("tool", "Snow.", tool_call_id=_CALL["id"])
        yield "tools offered", Chat(messages=[_QUESTION], tools=[_TOOL])
        yield "tool result", Chat(messages=[_QUESTION, call, result], tools=[_TOOL])


def _iter_outputs(card: ModelCard, preprocessor: Preprocessor) -> Iterator[tuple[str, ModelOutput]]:
    reasoning_format = resolve_reasoning_format(card)

    def make_output(text: str, chat: Chat | None = None, stop: tuple[str, ...] = ()) -> ModelOutput:
        """Tokenize `text` as the output for a chat, after any reasoning, or for a completion."""
        prompt_ids, context = preprocessor.encode(chat or Text("Hello")).token_ids, None
        if chat is not None:
            context = ChatContext(tools=chat.tools, template_kwargs=card.template_kwargs)
            text = _write_reasoning(reasoning_format, preprocessor.decode(prompt_ids)) + text
        request = Request(
            id="check",
            token_ids=prompt_ids,
            sampling=Sampling(max_tokens=4096),
            decoding=Decoding(stop=stop),
            chat=context,
        )
        output = preprocessor.encode(Text(text, add_special_tokens=False))
        return ModelOutput(request, output.token_ids)

    yield "split characters", make_output(_AWKWARD_TEXT)
    yield "stop string", make_output("Go on. THE END. More.", stop=("THE END",))
    content_header = ""
    if isinstance(reasoning_format, HarmonyFormat):
        content_header = reasoning_format.final_channel + reasoning_format.header_end
    with suppress(InvalidRequest):  # The model cannot chat, which the prompt cases already report.
        yield "chat answer", make_output(f"{content_header}It is cold.", Chat(messages=[_QUESTION]))
        example = write_example_call(card)
        if example and resolve_tool_format(card):
            chat = Chat(messages=[_QUESTION], tools=[_TOOL])
            yield "tool call", make_output(example, chat)
            yield "string of digits", make_output(example.replace("Oslo", "007"), chat)
            yield "no tool call", make_output(f"{content_header}No {{need}}.", chat)


def _write_reasoning(reasoning_format: ThinkTagFormat | HarmonyFormat | None, prompt: str) -> str:
    """Return the reasoning, with its markup, with which a model would follow this prompt."""
    match reasoning_format:
        case ThinkTagFormat() as tags if not prompt.rstrip().endswith(tags.close):
            opening = "" if prompt.rstrip().endswith(tags.open) else f"{tags.open}\n"
            return f"{opening}Hm.\n{tags.close}\n\n"
        case HarmonyFormat() as harmony:
            return f"{harmony.open}Hm.{harmony.close}{harmony.next_message}"
    return ""


def _postprocess(output: ModelOutput, postprocessor: Postprocessor) -> dict[str, Any]:
    stream, deltas = postprocessor.begin(output.request), []
    for used, token_id in enumerate(output.token_ids, 1):
        deltas.append(stream.push([token_id], "stop" if used == len(output.token_ids) else None))
        if deltas[-1].finish:
            break
    joined = join_deltas(deltas)
    # Ignore harmless differences: whitespace around markup, and the spacing within JSON.
    return {
        "reasoning": joined.reasoning.strip(),
        "content": joined.content.strip() if output.request.chat else joined.content,
        "tool_calls": [f"{c.name}({_normalize_json(c.arguments)})" for c in joined.tool_calls],
        "finish_reason": joined.finish,
    }


def _normalize_json(text: str) -> str:
    try:
        return json.dumps(json.loads(text), ensure_ascii=False)
    except ValueError:
        return text
