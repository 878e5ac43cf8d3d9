"""From deltas to a Message and its events, and from errors to Anthropic's."""

from collections.abc import Sequence
from functools import partial

from dyn_cli.core.errors import DynError, PromptTooLong
from dyn_cli.frontend.http.errors import error_status
from dyn_cli.frontend.http.sse import EVENTS, typed_event
from dyn_cli.frontend.protocols.anthropic.request import MessagesBody
from dyn_cli.frontend.protocols.common.content_blocks import ContentBlock, ContentBlocks, Step
from dyn_cli.frontend.protocols.common.fields import Json
from dyn_cli.frontend.serving.generation import ChoiceDelta, Generation
from dyn_cli.processing.parsers.values import load_json

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_PIECES_PER_PING = 32
_SIGNATURE = "unsigned"  # clients drop thinking that has none


def show_error(error: DynError) -> tuple[int, Json]:
    status, message = error_status(error), str(error)
    if isinstance(error, PromptTooLong):  # Claude Code compacts on these words, by these numbers
        excess = f"{error.prompt_tokens} tokens > {error.context_length - 1} maximum"
        message = f"prompt is too long: {excess}. {message}"
    cause = {"type": _ERROR_TYPES.get(status, "api_error"), "message": message}
    return status, {"type": "error", "error": cause}


class MessageWriter:
    def __init__(
        self, body: MessagesBody, fields: Json, request_id: str, generation: Generation
    ) -> None:
        self.stream_type = EVENTS.content_type if fields.get("stream") else None
        self._generation = generation
        self._stop_sequences = body.stop_sequences
        request = generation.request(0)
        room = generation.model.context_length - len(request.token_ids)
        fills_context = request.sampling.max_tokens == room and fields.get("max_tokens") != room
        self._reasons: dict[str | None, str] = {
            "tool_calls": "tool_use",
            "length": "model_context_window_exceeded" if fills_context else "max_tokens",
        }
        self._hides_thinking = bool(body.thinking and body.thinking.display == "omitted")
        self._blocks = ContentBlocks(partial(generation.call_id, 0))
        self._index = -1  # of the block that is being streamed
        self._envelope = {
            "id": f"msg_{request_id}",
            "type": "message",
            "role": "assistant",
            "model": generation.model_name,
        }

    def whole(self, deltas: Sequence[ChoiceDelta]) -> Json:
        for part in deltas:
            list(self._blocks.take(part.delta))
        content = [self._content(block) for block in self._blocks.all if not block.is_broken_call]
        return self._envelope | {"content": content, **self._ending(), "usage": self._usage()}

    def opening(self) -> bytes:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = self._usage() | {"output_tokens": 0}
        return typed_event("message_start", {"message": self._envelope | empty | {"usage": usage}})

    def events(self, deltas: Sequence[ChoiceDelta]) -> bytes:
        return b"".join([self._event(s) for part in deltas for s in self._blocks.take(part.delta)])

    def closing(self) -> bytes:
        ending = typed_event("message_delta", {"delta": self._ending(), "usage": self._usage()})
        return ending + typed_event("message_stop", {})

    def failure(self, error: DynError) -> bytes:
        return typed_event("error", show_error(error)[1])

    def _event(self, step: Step) -> bytes:
        action, block = step
        if block.kind == "call":
            return self._call_events(step)
        thinks = block.kind == "reasoning"
        if action == "open":
            return self._start(self._content(block) | ({"signature": ""} if thinks else {}))
        if action == "close":
            signed = self._delta("signature_delta", "signature", _SIGNATURE) if thinks else b""
            return signed + self._stop()
        if thinks and self._hides_thinking:
            return b""
        return self._delta(*_DELTAS[block.kind], block.pieces[-1])

    def _call_events(self, step: Step) -> bytes:
        """A call waits for its end: clients raise at bad JSON, and none can be taken back."""
        action, block = step
        if action == "grow" and not len(block.pieces) % _PIECES_PER_PING:
            return typed_event("ping", {})
        if action != "close" or block.is_broken_call:
            return b""
        start = self._start(self._content(block) | {"input": {}})
        return start + self._delta(*_DELTAS["call"], block.text) + self._stop()

    def _start(self, content: Json) -> bytes:
        self._index += 1
        return typed_event("content_block_start", {"index": self._index, "content_block": content})

    def _delta(self, kind: str, key: str, text: str) -> bytes:
        delta = {"type": kind, key: text}
        return typed_event("content_block_delta", {"index": self._index, "delta": delta})

    def _stop(self) -> bytes:
        return typed_event("content_block_stop", {"index": self._index})

    def _content(self, block: ContentBlock) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            thinking = "" if self._hides_thinking else block.text
            return {"type": "thinking", "thinking": thinking, "signature": _SIGNATURE}
        call = {"type": "tool_use", "id": block.call_id, "name": block.name}
        return call | {"input": load_json(block.text)}

    def _ending(self) -> Json:
        last = self._blocks.last
        if last.finish == "stop" and last.stop_string in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
        return {"stop_reason": self._reasons.get(last.finish, "end_turn"), "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }
