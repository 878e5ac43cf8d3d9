"""The framing of streamed responses: server-sent events and JSON lines."""

from typing import NamedTuple

from msgspec.json import encode


class StreamFraming(NamedTuple):
    """The bytes that separate a stream's JSON objects."""

    content_type: str
    prefix: bytes
    suffix: bytes
    done: bytes
    """The last frame of a chat completion or completion stream."""

    def encode(self, content: object) -> bytes:
        return self.prefix + encode(content) + self.suffix


SSE = StreamFraming("text/event-stream; charset=utf-8", b"data: ", b"\n\n", b"data: [DONE]\n\n")
JSON_LINES = StreamFraming("application/jsonlines", b"", b"\n", b"")
NDJSON = JSON_LINES._replace(content_type="application/x-ndjson")
KEEP_ALIVE_BY_CONTENT_TYPE = {
    SSE.content_type: b": keep-alive\n\n",
    # JSON lines have no comments, and clients fail on an empty line. JSON may begin with spaces.
    JSON_LINES.content_type: b" ",
    NDJSON.content_type: b" ",
}
"""The bytes that keep a silent stream's connection busy, and that clients ignore."""


def encode_typed_event(event_type: str, fields: dict[str, object]) -> bytes:
    """Encode a server-sent event whose name is repeated as `type`, as Responses and Messages do."""
    return b"event: %b\n%b" % (event_type.encode(), SSE.encode({"type": event_type, **fields}))
