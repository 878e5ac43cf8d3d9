"""Encodes a message's content blocks as the `content_block_…` events of a stream."""

from collections.abc import Callable, Collection

from msgspec.json import encode

from dyn_cli.frontend.http.sse import encode_typed_event
from dyn_cli.frontend.protocols.anthropic.partial_json import JsonPrefixChecker
from dyn_cli.frontend.protocols.common.content_blocks import BlockEvent, ContentBlock
from dyn_cli.frontend.validation import Json

_PIECES_PER_PING = 32
# Each token is one of these events, so they are formatted as bytes without building a dict.
_DELTA_EVENT = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%%d,"delta":{"type":"%b","%b":%%b}}\n\n'
)
_TEXT_DELTA = _DELTA_EVENT % (b"text_delta", b"text")
_THINKING_DELTA = _DELTA_EVENT % (b"thinking_delta", b"thinking")
_SIGNATURE_DELTA = _DELTA_EVENT % (b"signature_delta", b"signature")
_INPUT_DELTA = _DELTA_EVENT % (b"input_json_delta", b"partial_json")


class BlockEncoder:
    """Streams one block at a time, as Anthropic's clients expect.

    A call whose arguments are unfinished stays open when the next block opens, because a plug-in's
    parser may still add to them. The blocks after such a call wait until the message ends.
    """

    def __init__(
        self,
        sign: Callable[[ContentBlock], str],
        *,
        hides_thinking: bool,
        buffered_tools: Collection[object],
    ) -> None:
        """A call of one of the `buffered_tools` is sent only once it is complete and valid."""
        self._sign = sign
        self._hides_thinking = hides_thinking
        self._buffered_tools = buffered_tools
        self._current: ContentBlock | None = None
        self._waiting: list[ContentBlock] = []
        # Some invalid calls are left out, so a block's index here is not `ContentBlock.index`.
        self._index = -1
        self._checker = JsonPrefixChecker()
        self._num_sent_chars = 0

    def encode(self, event: BlockEvent) -> bytes:
        action, block = event
        if action == "append":
            return self.encode_append(block)
        if block is self._current:
            return self._close(block)
        if action == "open":
            if self._current is None:
                return self._open(block)
            self._waiting.append(block)
        return b""

    def encode_append(self, block: ContentBlock) -> bytes:
        """Return the event for a block's newest piece."""
        event = self._encode_piece(block, block.pieces[-1]) if block is self._current else b""
        return event or _encode_ping_if_due(block)

    def encode_waiting(self) -> bytes:
        """Return the events of the blocks that had to wait for the end of the message."""
        events = []
        for block in self._waiting:
            events.append(self._open(block))
            if block.kind != "call":  # closing a call sends it if it is valid
                events.append(self._encode_piece(block, block.text))
            events.append(self._close(block))
        return b"".join(events)

    def _open(self, block: ContentBlock) -> bytes:
        self._current = block
        if block.kind == "text":
            return self._encode_start({"type": "text", "text": ""})
        if block.kind == "reasoning":
            return self._encode_start({"type": "thinking", "thinking": "", "signature": ""})
        self._checker, self._num_sent_chars = JsonPrefixChecker(), 0
        return b""

    def _encode_piece(self, block: ContentBlock, piece: str) -> bytes:
        if block.kind == "text":
            return _TEXT_DELTA % (self._index, encode(piece))
        if block.kind == "reasoning":
            if self._hides_thinking:
                return b""
            return _THINKING_DELTA % (self._index, encode(piece))
        if block.name in self._buffered_tools:
            return b""
        arguments = self._checker.feed(piece)
        return self._encode_arguments(block, arguments) if arguments else b""

    def _close(self, block: ContentBlock) -> bytes:
        self._current, last = None, b""
        if block.kind == "reasoning":
            last = _SIGNATURE_DELTA % (self._index, encode(self._sign(block)))
        elif block.is_invalid_call:
            if not self._num_sent_chars:
                return b""
        elif block.kind == "call":
            last = self._encode_arguments(block, block.text[self._num_sent_chars :])
        return last + encode_typed_event("content_block_stop", {"index": self._index})

    def _encode_arguments(self, call: ContentBlock, text: str) -> bytes:
        """Return the event for a piece of a call's arguments. The first piece starts the block."""
        start = b""
        if not self._num_sent_chars:
            fields = {"type": "tool_use", "id": call.call_id, "name": call.name, "input": {}}
            start = self._encode_start(fields)
        self._num_sent_chars += len(text)
        return start + _INPUT_DELTA % (self._index, encode(text))

    def _encode_start(self, content_block: Json) -> bytes:
        self._index += 1
        fields = {"index": self._index, "content_block": content_block}
        return encode_typed_event("content_block_start", fields)


def _encode_ping_if_due(block: ContentBlock) -> bytes:
    """Return a ping for every few pieces of a block that is held back, to show progress."""
    return b"" if len(block.pieces) % _PIECES_PER_PING else encode_typed_event("ping", {})
