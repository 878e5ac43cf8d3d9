"""Parses one streamed response, and records when each of its tokens arrived."""

import time
from array import array
from typing import Any

import msgspec
from msgspec import Struct

from dyn_cli.commands.manage.address import sanitize_for_terminal

_MAX_ERROR_LENGTH = 300


# These structs hold only the fields that a benchmark needs, so msgspec skips the rest. `gc=False`
# keeps the ones that are created for every token away from the garbage collector.
class _StreamDelta(Struct, gc=False):
    """The `delta` of a chat completion chunk."""

    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None


class _StreamChoice(Struct, gc=False):
    """One choice of a chunk. Chat completions set `delta`, and plain completions set `text`."""

    delta: _StreamDelta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _ReportedPromptDetails(Struct):
    """The `prompt_tokens_details` of a response's usage."""

    cached_tokens: int | None = None


class ReportedUsage(Struct):
    """The token counts that the server reports for a response."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _ReportedPromptDetails | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class _StreamChunk(Struct, gc=False):
    """The JSON of one server-sent event."""

    choices: list[_StreamChoice] = []
    usage: ReportedUsage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_StreamChunk).decode


class TimedResponse:
    """The text, usage and timing of one streamed response. Times come from `time.perf_counter`."""

    def __init__(self, sent_at: float) -> None:
        self.sent_at = self.ended_at = sent_at
        self.token_times = array("d")
        """The arrival time of each chunk that has output. One chunk may hold several tokens."""
        self.text = ""
        self.usage: ReportedUsage | None = None
        self.error: str | None = None
        """The reason why the request failed, or None if it succeeded."""
        self._text_pieces: list[str] = []
        self._has_finish_reason = False
        self._partial_line = b""

    @property
    def output_tokens(self) -> int:
        """The server's count of generated tokens, or the number of chunks if it reports none."""
        return self.usage.completion_tokens if self.usage else len(self.token_times)

    def feed(self, data: bytes) -> None:
        """Parse the next bytes of the response body."""
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                try:
                    self._add_chunk(_decode_chunk(line[5:]))
                except (msgspec.DecodeError, UnicodeError):
                    # Testing for [DONE] only here saves a comparison for every token.
                    if line[5:].strip() != b"[DONE]":
                        self.error = "a streamed event is not in OpenAI's format"

    def finish(self) -> None:
        """Record the end of the response, which has failed if no chunk had a finish reason."""
        self.ended_at = time.perf_counter()
        self.text, self._text_pieces = "".join(self._text_pieces), []
        if not self._has_finish_reason:
            self.error = self.error or "the stream ended without a finish_reason"

    def _add_chunk(self, chunk: _StreamChunk) -> None:
        for choice in chunk.choices:
            delta = choice.delta
            text = delta.content if delta else choice.text
            if text:
                self._text_pieces.append(text)
            has_output = text or (
                delta and (delta.reasoning or delta.reasoning_content or delta.tool_calls)
            )
            # A response without any output still needs a time to its first token.
            if has_output or (choice.finish_reason and not self.token_times):
                self.token_times.append(time.perf_counter())
            if choice.finish_reason:
                self._has_finish_reason = True
        if chunk.usage:
            self.usage = chunk.usage
        if chunk.error:
            error = chunk.error
            message = error.get("message", error) if isinstance(error, dict) else error
            self.error = f"error event: {sanitize_for_terminal(str(message))[:_MAX_ERROR_LENGTH]}"
