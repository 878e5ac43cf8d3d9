"""How a stream keeps its JSON objects apart."""

from typing import NamedTuple

from msgspec.json import encode


class Framing(NamedTuple):
    content_type: str
    before: bytes
    after: bytes
    done: bytes
    """How OpenAI's two older routes end."""

    def frame(self, content: object) -> bytes:
        return self.before + encode(content) + self.after


EVENTS = Framing("text/event-stream; charset=utf-8", b"data: ", b"\n\n", b"data: [DONE]\n\n")
JSON_LINES = Framing("application/jsonlines", b"", b"\n", b"")


def typed_event(kind: str, fields: dict[str, object]) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), EVENTS.frame({"type": kind, **fields}))
