"""Renders deltas, embeddings and errors in Ollama's format."""

import math
import time
from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec

from dyn_cli.core.errors import DynError
from dyn_cli.core.request import ToolCallDelta, join_calls, join_deltas
from dyn_cli.frontend.http.errors import get_error_status
from dyn_cli.frontend.http.sse import NDJSON
from dyn_cli.frontend.protocols.common.embeddings import shorten_embedding
from dyn_cli.frontend.protocols.common.logprobs import join_logprobs, render_chat_logprobs
from dyn_cli.frontend.protocols.ollama.request import OllamaBody, OllamaChatBody
from dyn_cli.frontend.serving.generation import Generation
from dyn_cli.frontend.serving.held_output import ChoiceDelta
from dyn_cli.frontend.validation import Json
from dyn_cli.ipc.link import OutputLogprobs


def render_ollama_error(error: DynError) -> tuple[int, Json]:
    return get_error_status(error), {"error": str(error)}


def to_nanoseconds(duration_s: float) -> int:
    """Convert a duration to Ollama's unit. The result is never 0, because clients divide by it."""
    return max(1, round(duration_s * 1e9))


def render_load_response(body: OllamaBody, model_name: str) -> Json:
    """Return the response to a request that had no input, and so only loaded the model."""
    return _render_text(body, model_name, "", "") | {"done": True, "done_reason": "load"}


def render_embeddings(vectors: Sequence[Sequence[float]], dimensions: int) -> list[msgspec.Raw]:
    """Scale each vector to length 1, as Ollama does for every model.

    Each is encoded apart, so that other threads get the GIL in between.
    """
    rendered = []
    for whole in vectors:
        vector = shorten_embedding(whole, dimensions or len(whole))
        length = math.hypot(*vector) or 1
        rendered.append(msgspec.Raw(msgspec.json.encode([value / length for value in vector])))
    return rendered


class OllamaWriter:
    """The `ResponseWriter` of /api/chat and /api/generate.

    Ollama's tool calls are whole objects, so a stream holds them back until the response ends.
    """

    def __init__(self, body: OllamaBody, generation: Generation) -> None:
        self.stream_content_type = NDJSON.content_type if body.stream else None
        self._body = body
        self._generation = generation
        self._call_pieces: list[ToolCallDelta] = []

    def body(self, deltas: Sequence[ChoiceDelta]) -> Json:
        delta = join_deltas([part.delta for part in deltas])
        logprobs = join_logprobs(part.logprobs for part in deltas)
        rendered = self._render(delta.content, delta.reasoning, delta.tool_calls, logprobs)
        return rendered | self._render_ending(delta.finish)

    def stream_start(self) -> bytes:
        return b""

    def stream_delta(self, part: ChoiceDelta) -> bytes:
        delta, lines = part.delta, b""
        self._call_pieces += delta.tool_calls
        calls = join_calls(self._call_pieces) if delta.finish else []
        if delta.content or delta.reasoning or calls or part.logprobs:
            lines = NDJSON.encode(
                self._render(delta.content, delta.reasoning, calls, part.logprobs)
            )
        if delta.finish:
            lines += NDJSON.encode(
                self._render("", "", [], None) | self._render_ending(delta.finish)
            )
        return lines

    def stream_end(self) -> bytes:
        return b""

    def stream_error(self, error: DynError) -> bytes:
        return NDJSON.encode(render_ollama_error(error)[1])

    def _render(
        self,
        content: str,
        thinking: str,
        calls: Sequence[ToolCallDelta],
        logprobs: OutputLogprobs | None,
    ) -> Json:
        tool_calls = []
        for call in calls:
            arguments = _parse_arguments(call.arguments)
            if arguments is None:  # Clients need an object, so a call that was cut short is text.
                content += f"{call.name}({call.arguments}"
                continue
            function = {"index": call.index, "name": call.name, "arguments": arguments}
            call_id = self._generation.get_call_id(0, call.index)
            tool_calls.append({"id": call_id, "function": function})
        rendered = _render_text(self._body, self._generation.model_name, content, thinking)
        if tool_calls:
            rendered["message"]["tool_calls"] = tool_calls
        if logprobs:
            rendered["logprobs"] = render_chat_logprobs(logprobs)["content"]
        return rendered

    def _render_ending(self, finish: str | None) -> Json:
        context, usage, now = self._generation.context, self._generation.usage, time.monotonic()
        first_output_at = context.first_output_at or now
        return {
            "done": True,
            "done_reason": "length" if finish == "length" else "stop",
            "total_duration": to_nanoseconds(now - context.arrived_at),
            "load_duration": 0,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": to_nanoseconds(first_output_at - context.arrived_at),
            "eval_count": usage.completion_tokens,
            "eval_duration": to_nanoseconds(now - first_output_at),
        }


def _render_text(body: OllamaBody, model_name: str, content: str, thinking: str) -> Json:
    is_chat = isinstance(body, OllamaChatBody)
    text = {"role": "assistant", "content": content} if is_chat else {"response": content}
    if thinking:
        text["thinking"] = thinking
    head = {"model": model_name, "created_at": datetime.now(UTC)}
    return {**head, **({"message": text} if is_chat else text), "done": False}


def _parse_arguments(text: str) -> Json | None:
    try:
        return msgspec.json.decode(text, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return None
