"""One conversation of a benchmark, and the random text that it is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import httpx
import msgspec

Json = dict[str, Any]

_WORDS_PER_PHRASE = 12


class FollowUp(NamedTuple):
    """The part that a later request adds to a conversation, after the server's last response."""

    message: Json
    tool_calls: Sequence[Json] = ()
    """The calls that are added to the last response, and whose result `message` is."""

    def build_messages(self, response_text: str) -> list[Json]:
        calls = {"tool_calls": self.tool_calls} if self.tool_calls else {}
        return [{"role": "assistant", "content": response_text, **calls}, self.message]


@dataclass(frozen=True, slots=True)
class SingleRequest:
    """One request to a route other than those that generate text."""

    path: str
    fields: Mapping[str, Any]
    file: bytes | None = None

    def encode(self, extra_fields: Mapping[str, Any]) -> tuple[bytes, str]:
        """Return the body and its content type."""
        fields = {k: v for k, v in {**self.fields, **extra_fields}.items() if v is not None}
        if self.file is None:
            return msgspec.json.encode(fields), "application/json"
        form = httpx.Request("POST", "/", data=fields, files={"file": ("noise.wav", self.file)})
        return form.read(), form.headers["content-type"]


@dataclass(frozen=True, slots=True)
class BenchConversation:
    """A series of requests, each of which repeats the messages and responses before it."""

    first_messages: Sequence[Json]
    max_tokens: int
    follow_ups: Sequence[FollowUp] = ()
    tools: Sequence[Json] = ()
    start_s: float = 0
    """The time from the start of the run at which an open-loop load sends the first request."""
    single_request: SingleRequest | None = None
    """The request to send in place of a chat."""


def build_message(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def generate_text(words: Sequence[str], length: int, random: Random) -> str:
    """Return `length` words of random text.

    The text begins with independent words, so that no two texts share a prefix by chance. It goes
    on with consecutive words, which keeps the phrases of a `--text` file intact.
    """
    chosen = random.choices(words, k=_WORDS_PER_PHRASE)
    while len(chosen) < length:
        start = random.randrange(len(words))
        chosen += words[start : start + _WORDS_PER_PHRASE]
    return " ".join(chosen[:length])
