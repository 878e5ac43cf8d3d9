"""Batches the outputs of a link's sequences into frames, and merges them for a busy frontend."""

import asyncio
from collections.abc import Callable
from itertools import chain

from dyn_cli.core.request import Delta, ToolCallDelta
from dyn_cli.ipc.link import SequenceOutput, StepOutputs


class Outbox:
    """The outputs that a link has not sent yet. Each sequence's outputs keep their order."""

    def __init__(self, send: Callable[[StepOutputs], None]) -> None:
        self.max_delay_s: float = 0
        """How long an output may wait for the next ones of its sequence. The frontend sets it."""
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._ready: list[SequenceOutput] = []
        self._delayed: dict[int, list[SequenceOutput]] = {}
        """The outputs that wait, by stream. They leave together, as those of one step must."""
        self._timer: asyncio.TimerHandle | None = None

    def add(self, output: SequenceOutput, may_wait: bool = False) -> None:
        """Send an output with the rest of its engine step or, if it `may_wait`, a little later."""
        if may_wait and self.max_delay_s:
            delayed = self._delayed.setdefault(output.stream_id, [])
            if not (delayed and _try_merge(delayed[-1], output)):
                delayed.append(output)
            self._timer = self._timer or self._loop.call_later(self.max_delay_s, self._send_delayed)
            return
        # An engine step wakes all of its sequences at once, and `call_soon` runs the flush after
        # the last of them. So the whole step costs one frame and one write.
        if not self._ready:
            self._loop.call_soon(self._flush)
        if self._delayed:
            self._ready += self._delayed.pop(output.stream_id, ())
        self._ready.append(output)

    def _send_delayed(self) -> None:
        self._ready += chain.from_iterable(self._delayed.values())
        self._delayed, self._timer = {}, None
        self._flush()

    def _flush(self) -> None:
        outputs, self._ready = self._ready, []
        if outputs:
            self._send(StepOutputs(outputs))


def _try_merge(earlier: SequenceOutput, later: SequenceOutput) -> bool:
    """Append `later` to `earlier` and return True, if both continue the same single text.

    Joining any others would lose their order, or change the count of reasoning tokens.
    """
    first, second = earlier.delta, later.delta
    assert first
    assert second
    text = _find_continued_text(first)
    if text is None or text != _find_continued_text(second):
        return False
    calls = [
        ToolCallDelta(call.index, None, call.arguments + second.tool_calls[0].arguments)
        for call in first.tool_calls
    ]
    token_ids = first.token_ids + second.token_ids
    content, reasoning = first.content + second.content, first.reasoning + second.reasoning
    earlier.delta = Delta(token_ids, content, None, reasoning, calls)
    earlier.reasoning_end = later.reasoning_end
    return True


def _find_continued_text(delta: Delta) -> str | int | None:
    """Return the one text that a delta continues: content, reasoning, or a call by its index."""
    if not delta.tool_calls:
        return (None if delta.content else "reasoning") if delta.reasoning else "content"
    call, *others = delta.tool_calls
    is_mixed = others or delta.content or delta.reasoning
    return None if is_mixed or call.name is not None else call.index
