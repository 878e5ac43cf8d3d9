"""Renders deltas as the bodies and chunks of chat completions and completions."""

import hashlib
import time
from collections.abc import Iterable, Sequence

from msgspec.json import encode
from msgspec.structs import replace

from dyn_cli import __version__
from dyn_cli.config.http import ApiSettings
from dyn_cli.core.errors import DynError
from dyn_cli.core.request import Delta, ToolCallDelta, join_calls, join_deltas
from dyn_cli.frontend.http.errors import render_openai_error
from dyn_cli.frontend.http.sse import StreamFraming
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.protocols.common.logprobs import (
    join_logprobs,
    render_chat_logprobs,
    render_completion_logprobs,
    render_echo_logprobs,
    render_prompt_logprobs,
)
from dyn_cli.frontend.protocols.openai.custom_calls import CustomCalls
from dyn_cli.frontend.protocols.openai.request import ChatBody, CompletionBody
from dyn_cli.frontend.serving.generation import Generation
from dyn_cli.frontend.serving.held_output import ChoiceDelta, group_by_choice
from dyn_cli.frontend.validation import Json
from dyn_cli.ipc.link import OutputLogprobs

# Nearly every chunk only continues one text, and is formatted as bytes without building a dict.
_UNFINISHED_CHOICE = b'{"index":%%d,"logprobs":null,"finish_reason":null,%b}'
_COMPLETION_TEXT = b'"text":%b'
_CHAT_TEXT = b'"delta":{"content":%b}'
_REASONING = b'"delta":{"reasoning_content":%b,"reasoning":%b}'
_ARGUMENTS = b'"delta":{"tool_calls":[{"index":%d,"function":{"arguments":%b}}]}'


class CompletionWriter:
    """The `ResponseWriter` for both chat completions and completions."""

    def __init__(
        self,
        settings: ApiSettings,
        body: ChatBody | CompletionBody,
        framing: StreamFraming,
        echoed_prompts: Sequence[str],
        generation: Generation,
    ) -> None:
        """`echoed_prompts` has the text of each prompt if the request has `echo`."""
        self.stream_content_type = framing.content_type if body.stream else None
        self._body = body
        self._framing = framing
        self._generation = generation
        self._is_chat = isinstance(body, ChatBody)
        self._role = settings.response_role
        self._unsent_echoes = dict(enumerate(t for t in echoed_prompts for _ in range(body.n)))
        self._is_echo_only = isinstance(body, CompletionBody) and body.is_echo_only
        # OpenAI finishes with `stop` if `tool_choice` names the function.
        tool_choice = body.tool_choice if isinstance(body, ChatBody) else None
        is_named = isinstance(tool_choice, dict) and tool_choice["type"] != "allowed_tools"
        self._finish_after_calls = "stop" if is_named else "tool_calls"
        custom_names = body.custom_tool_names if isinstance(body, ChatBody) and body.tools else None
        self._custom_calls = CustomCalls(custom_names) if custom_names else None

        self._may_reason = self._is_chat and bool(generation.model.card.reasoning_parser)
        # As in vLLM, hidden reasoning takes the tokens with it, since they would spell it out.
        shows_tokens = body.include_reasoning or not self._may_reason
        self._has_logprobs = shows_tokens and body.num_top_logprobs is not None
        self._has_token_ids = shows_tokens and body.return_token_ids
        self._has_token_details = self._has_token_ids or self._has_logprobs
        self._text_offsets = [0] * generation.num_choices
        as_ids = body.return_tokens_as_token_ids
        self._tokens_as_ids = settings.return_tokens_as_token_ids if as_ids is None else as_ids

        options, is_forced = body.stream_options, settings.enable_force_include_usage
        by_default = is_forced or settings.stream_response_default_include_usage
        self._has_final_usage = by_default or bool(options and options.include_usage)
        self._has_continuous_usage = is_forced or bool(options and options.continuous_usage_stats)

        self._envelope = _build_envelope(settings, body, generation)
        # The envelope is encoded once, and left open for each chunk's own fields.
        self._chunk_prefix = framing.prefix + encode(self._envelope)[:-1] + b',"choices":['
        self._needs_dicts = bool(
            self._has_continuous_usage or self._has_token_details or echoed_prompts
        )
        self._text_chunk = self._build_format(_CHAT_TEXT if self._is_chat else _COMPLETION_TEXT)
        self._reasoning_chunk = self._build_format(_REASONING)
        self._arguments_chunk = self._build_format(_ARGUMENTS)

    def body(self, deltas: Iterable[ChoiceDelta]) -> Json:
        body: Json = self._envelope | {"choices": [], "usage": self._render_usage()}
        for index, parts in enumerate(group_by_choice(deltas, self._generation.num_choices)):
            logprobs = join_logprobs(part.logprobs for part in parts)
            choice = self._render_choice(index, join_deltas([p.delta for p in parts]), logprobs)
            if logprobs and self._body.prompt_logprobs is not None:
                holder = body if self._is_chat else choice  # as in vLLM
                holder["prompt_logprobs"] = render_prompt_logprobs(logprobs)
            body["choices"].append(choice)
        return body

    def stream_start(self) -> bytes:
        if not self._is_chat:
            return b""
        opening = {"delta": {"role": self._role, "content": ""}, "finish_reason": None}
        return b"".join(
            self._encode_chunk({"index": index, "logprobs": None} | opening)
            for index in range(self._generation.num_choices)
        )

    def stream_delta(self, part: ChoiceDelta) -> bytes:
        delta = part.delta
        content, reasoning, calls = delta.content, delta.reasoning, delta.tool_calls
        if not (content or reasoning or calls or delta.finish or self._has_token_details):
            return b""  # the worker is holding these tokens' text back
        if not (delta.finish or self._needs_dicts):
            if not (reasoning or calls):
                return self._text_chunk % (part.choice, encode(content))
            if self._is_chat and not (content or calls):
                text = encode(reasoning)
                return self._reasoning_chunk % (part.choice, text, text)
            is_plain = self._is_chat and not (content or reasoning or self._custom_calls)
            if is_plain and len(calls) == 1 and calls[0].name is None:
                arguments = encode(calls[0].arguments)
                return self._arguments_chunk % (part.choice, calls[0].index, arguments)
        return self._encode_chunk(self._render_choice(part.choice, delta, part.logprobs))

    def stream_end(self) -> bytes:
        usage = self._encode_chunk_with_usage(b"") if self._has_final_usage else b""
        return usage + self._framing.done

    def stream_error(self, error: DynError) -> bytes:
        return self._framing.encode(render_openai_error(error)[1]) + self._framing.done

    def _build_format(self, fields: bytes) -> bytes:
        """Return the `%` format of a chunk, which takes the choice's index and then `fields`."""
        prefix = self._chunk_prefix.replace(b"%", b"%%")
        return prefix + _UNFINISHED_CHOICE % fields + b"]}" + self._framing.suffix

    def _render_choice(self, index: int, delta: Delta, logprobs: OutputLogprobs | None) -> Json:
        if index in self._unsent_echoes:
            return self._render_choice_with_echo(index, delta, logprobs)
        finish = self._finish_after_calls if delta.finish == "tool_calls" else delta.finish
        choice: Json = {"index": index, "logprobs": None, "finish_reason": finish}
        if not self._is_chat:
            choice["text"] = delta.content
        elif self._body.stream:
            choice["delta"] = self._render_delta(index, delta)
        else:
            choice["message"] = self._render_message(index, delta)
        if self._has_token_ids:
            choice["token_ids"] = delta.token_ids
        if logprobs and self._has_logprobs:
            choice["logprobs"] = self._render_logprobs(index, logprobs)
        return choice

    def _render_choice_with_echo(
        self, index: int, delta: Delta, logprobs: OutputLogprobs | None
    ) -> Json:
        if self._is_echo_only:  # drop the one token that the engine had to generate
            delta, logprobs = Delta([], finish="length"), logprobs and replace(logprobs, tokens=[])
        echoed = replace(delta, content=self._unsent_echoes.pop(index) + delta.content)
        choice = self._render_choice(index, echoed, None)
        if logprobs and self._has_logprobs:
            first_token_id = self._generation.get_prompt_ids(index)[0]
            choice["logprobs"], self._text_offsets[index] = render_echo_logprobs(
                logprobs, first_token_id, as_ids=self._tokens_as_ids
            )
        return choice

    def _render_logprobs(self, index: int, logprobs: OutputLogprobs) -> Json:
        if self._is_chat:
            return render_chat_logprobs(logprobs, as_ids=self._tokens_as_ids)
        rendered, self._text_offsets[index] = render_completion_logprobs(
            logprobs, self._text_offsets[index], as_ids=self._tokens_as_ids
        )
        return rendered

    def _render_message(self, index: int, delta: Delta) -> Json:
        message: Json = {"role": self._role, "content": None, "refusal": None}
        message |= self._render_delta(index, delta)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return message

    def _render_delta(self, index: int, delta: Delta) -> Json:
        if self._custom_calls:
            delta = self._custom_calls.decode(index, delta)
        if not (delta.reasoning or delta.tool_calls):
            return {"content": delta.content}
        rendered: Json = {"content": delta.content} if delta.content else {}
        if delta.reasoning:  # some clients read the first of these keys, and some the second
            rendered["reasoning_content"] = rendered["reasoning"] = delta.reasoning
        if delta.tool_calls:
            calls = join_calls(delta.tool_calls)
            rendered["tool_calls"] = [self._render_call(index, call) for call in calls]
        return rendered

    def _render_call(self, index: int, call: ToolCallDelta) -> Json:
        kind, key = "function", "arguments"
        if self._custom_calls and self._custom_calls.is_custom(index, call):
            kind, key = "custom", "input"
        if call.name is None:
            return {"index": call.index, kind: {key: call.arguments}}
        return {
            "index": call.index,
            "id": self._generation.get_call_id(index, call.index),
            "type": kind,
            kind: {"name": call.name, key: call.arguments},
        }

    def _render_usage(self) -> Json:
        usage = self._generation.usage
        completion_tokens = 0 if self._is_echo_only else usage.completion_tokens
        rendered = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": usage.prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        if self._may_reason or usage.reasoning_tokens:
            rendered["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
        return rendered

    def _encode_chunk(self, choice: Json) -> bytes:
        if self._has_continuous_usage:
            return self._encode_chunk_with_usage(encode(choice))
        return b"%b%b]}%b" % (self._chunk_prefix, encode(choice), self._framing.suffix)

    def _encode_chunk_with_usage(self, choice: bytes) -> bytes:
        usage = encode(self._render_usage())
        return b'%b%b],"usage":%b}%b' % (self._chunk_prefix, choice, usage, self._framing.suffix)


def _build_envelope(
    settings: ApiSettings, body: ChatBody | CompletionBody, generation: Generation
) -> Json:
    """Return the fields that a response's body, or each of its chunks, begins with."""
    if isinstance(body, ChatBody):
        prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
    else:
        prefix, kind = "cmpl", "text_completion"
    envelope = {
        "id": f"{prefix}-{generation.context.id}",
        "object": kind,
        "created": int(time.time()),
        "model": generation.model_name,
    }
    if settings.fingerprint_mode != "none":
        envelope["system_fingerprint"] = _compute_fingerprint(settings, generation.model)
    return envelope


def _compute_fingerprint(settings: ApiSettings, model: ServedModel) -> str:
    """Return a `system_fingerprint`, which changes with the weights or an engine's release."""
    if settings.fingerprint_value:
        return settings.fingerprint_value
    engines = sorted({f"{engine.backend}-{engine.version}" for engine in model.engines})
    weights = sorted({engine.weights_digest for engine in model.engines})
    digest = hashlib.sha256(encode([engines, weights, model.card])).hexdigest()[:8]
    named = engines if settings.fingerprint_mode == "full" else []
    return "-".join(["dyn", __version__, *named, digest])
