"""Renders deltas as a Message or as its stream of events, and errors in Anthropic's format."""

from collections.abc import Sequence
from functools import partial

from dyn_cli.core.errors import DynError, PromptTooLong
from dyn_cli.frontend.http.errors import get_error_status
from dyn_cli.frontend.http.sse import SSE, encode_typed_event
from dyn_cli.frontend.protocols.anthropic.request import MessagesBody
from dyn_cli.frontend.protocols.anthropic.signature import EMPTY_SIGNATURE, encode_signature
from dyn_cli.frontend.protocols.anthropic.stream import BlockEncoder
from dyn_cli.frontend.protocols.common.content_blocks import ContentBlock, ContentBlocks
from dyn_cli.frontend.serving.generation import Generation
from dyn_cli.frontend.serving.held_output import ChoiceDelta
from dyn_cli.frontend.validation import Json
from dyn_cli.processing.parsers.values import load_json

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def render_anthropic_error(error: DynError) -> tuple[int, Json]:
    status, message = get_error_status(error), str(error)
    if isinstance(error, PromptTooLong):
        # Claude Code compacts its history when it sees these words, and reads these numbers.
        excess = f"{error.prompt_tokens} tokens > {error.context_length - 1} maximum"
        message = f"prompt is too long: {excess}. {message}"
    details = {"type": _ERROR_TYPES.get(status, "api_error"), "message": message}
    return status, {"type": "error", "error": details}


class MessageWriter:
    """The `ResponseWriter` for the Messages API."""

    def __init__(self, body: MessagesBody, generation: Generation) -> None:
        self.stream_content_type = SSE.content_type if body.stream else None
        self._generation = generation
        self._stop_sequences = body.stop_sequences
        room = generation.model.context_length - len(generation.get_prompt_ids(0))
        is_clamped = generation.get_sampling(0).max_tokens == room and body.max_tokens != room
        self._stop_reasons: dict[str | None, str] = {
            "tool_calls": "tool_use",
            "length": "model_context_window_exceeded" if is_clamped else "max_tokens",
        }
        self._hides_thinking = bool(body.thinking and body.thinking.display == "omitted")
        self._content = ContentBlocks(partial(generation.get_call_id, 0))
        buffered = [t.get("name") for t in body.tools if t.get("eager_input_streaming") is False]
        self._encoder = BlockEncoder(
            self._sign, hides_thinking=self._hides_thinking, buffered_tools=buffered
        )
        self._envelope = {
            "id": f"msg_{generation.context.id}",
            "type": "message",
            "role": "assistant",
            "model": generation.model_name,
        }

    def body(self, deltas: Sequence[ChoiceDelta]) -> Json:
        for part in deltas:
            list(self._content.add(part.delta))
        content = [self._render_block(b) for b in self._content.blocks if not b.is_invalid_call]
        usage = self._render_usage()
        return self._envelope | {"content": content, **self._render_stop(), "usage": usage}

    def stream_start(self) -> bytes:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = self._envelope | empty | {"usage": self._render_usage() | {"output_tokens": 0}}
        return encode_typed_event("message_start", {"message": message})

    def stream_delta(self, part: ChoiceDelta) -> bytes:
        block = self._content.try_append(part.delta)
        if block:
            return self._encoder.encode_append(block)
        return b"".join(map(self._encoder.encode, self._content.add(part.delta)))

    def stream_end(self) -> bytes:
        fields: Json = {"delta": self._render_stop(), "usage": self._render_usage()}
        end = encode_typed_event("message_delta", fields) + encode_typed_event("message_stop", {})
        return self._encoder.encode_waiting() + end

    def stream_error(self, error: DynError) -> bytes:
        return encode_typed_event("error", render_anthropic_error(error)[1])

    def _sign(self, thinking: ContentBlock) -> str:
        return encode_signature(thinking.text) if self._hides_thinking else EMPTY_SIGNATURE

    def _render_block(self, block: ContentBlock) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            thinking = "" if self._hides_thinking else block.text
            return {"type": "thinking", "thinking": thinking, "signature": self._sign(block)}
        call = {"type": "tool_use", "id": block.call_id, "name": block.name}
        return call | {"input": load_json(block.text)}

    def _render_stop(self) -> Json:
        last = self._content.last_delta
        if last.finish == "stop" and last.stop_string in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
        reason = self._stop_reasons.get(last.finish, "end_turn")
        return {"stop_reason": reason, "stop_sequence": None}

    def _render_usage(self) -> Json:
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }
