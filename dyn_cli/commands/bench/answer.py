"""One streamed answer, with the times at which its parts arrived."""

import time
from array import array
from typing import Any

import msgspec
from msgspec import Struct

from dyn_cli.commands.manage.address import printable


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class _Event(Struct, gc=False):
    choices: list[_Choice] = []
    usage: Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class Answer:
    def __init__(self, sent_at: float) -> None:
        self.sent_at = self.ended_at = sent_at
        self.token_times = array("d")
        """Of each event that has output. A server may put several tokens into one."""
        self.text = ""
        self.usage: Usage | None = None
        self.error: str | None = None
        self._pieces: list[str] = []
        self._has_finished = False
        self._rest = b""

    @property
    def output_tokens(self) -> int:
        return self.usage.completion_tokens if self.usage else len(self.token_times)

    def feed(self, data: bytes) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                try:
                    self._note(_decode(line[5:]))
                except (msgspec.DecodeError, UnicodeError):
                    if line[5:].strip() != b"[DONE]":
                        self.error = "an event is not in OpenAI's form"

    def end(self) -> None:
        self.ended_at = time.perf_counter()
        self.text, self._pieces = "".join(self._pieces), []
        if not self._has_finished:
            self.error = self.error or "the stream ended without a finish_reason"

    def _note(self, event: _Event) -> None:
        for choice in event.choices:
            delta = choice.delta
            if text := delta.content if delta else choice.text:
                self._pieces.append(text)
            has_output = text or (
                delta and (delta.reasoning or delta.reasoning_content or delta.tool_calls)
            )
            if has_output or (choice.finish_reason and not self.token_times):
                self.token_times.append(time.perf_counter())
            if choice.finish_reason:
                self._has_finished = True
        if event.usage:
            self.usage = event.usage
        if error := event.error:
            message = error.get("message", error) if isinstance(error, dict) else error
            self.error = f"error event: {printable(str(message))[:300]}"
