"""Standard streams that never make the launcher wait for whoever reads them."""

import io
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import TextIO

_MAX_BUFFERED_BYTES = 4 * 2**20
_CHUNKS_PER_WRITE = 8
_EXIT_WAIT_S = 2


class NonBlockingOutput(io.TextIOBase):
    """A text stream that a thread writes out. While its buffer is full, new lines are dropped.

    The descriptor itself stays blocking, because other processes share that setting.
    """

    def __init__(self, stream: TextIO, describe_dropped: Callable[[int], str]) -> None:
        """`describe_dropped` returns the text that takes the place of that many dropped lines."""
        self._stream = stream
        self._describe_dropped = describe_dropped
        self._unflushed: list[str] = []
        self._chunks: deque[bytes] = deque()
        self._num_bytes = 0
        self._num_dropped = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._write_forever, name="output", daemon=True).start()

    @property
    def encoding(self) -> str:  # type: ignore[override]  # the base class has a plain attribute
        return self._stream.encoding

    def fileno(self) -> int:
        return self._stream.fileno()

    def isatty(self) -> bool:
        return self._stream.isatty()

    def write(self, text: str) -> int:
        with self._changed:
            self._unflushed.append(text)
            if text.endswith("\n"):
                self.flush()
        return len(text)

    def flush(self) -> None:
        with self._changed:
            text, self._unflushed = "".join(self._unflushed), []
            if self._num_dropped or self._num_bytes > _MAX_BUFFERED_BYTES:
                self._num_dropped += text.count("\n")
            elif text:
                self._enqueue(text)

    def wait_until_written(self) -> bool:
        """Wait for as long as the reader makes progress. Return whether all has been written."""
        self.flush()
        with self._changed:
            while self._chunks and self._changed.wait(_EXIT_WAIT_S):
                pass
            return not self._chunks

    def _enqueue(self, text: str) -> None:
        chunk = text.encode(self.encoding, "backslashreplace")
        self._chunks.append(chunk)
        self._num_bytes += len(chunk)
        self._changed.notify_all()

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks)
                chunks = list(islice(self._chunks, _CHUNKS_PER_WRITE))
            with suppress(OSError):  # a closed pipe is no reason to stop serving
                _write_all(self.fileno(), b"".join(chunks))
            with self._changed:
                self._num_bytes -= sum(len(self._chunks.popleft()) for _ in chunks)
                if self._num_dropped and not self._chunks:
                    self._enqueue(self._describe_dropped(self._num_dropped))
                    self._num_dropped = 0
                self._changed.notify_all()


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        select.select([], [descriptor], [])  # another process may have made it non-blocking
        with suppress(BlockingIOError):
            data = data[os.write(descriptor, data) :]


@contextmanager
def unblock_standard_streams(describe_dropped: Callable[[int], str]) -> Iterator[None]:
    """Replace `sys.stdout` and `sys.stderr` during the block.

    A stream whose reader has stalled stays replaced, so that the process can still exit.
    """
    originals = {name: getattr(sys, name) for name in ("stdout", "stderr")}
    # Streams that lead to the same file share one thread, which keeps their lines in order.
    by_file: dict[tuple[int, int], NonBlockingOutput] = {}
    outputs = {}
    for name, stream in originals.items():
        if stream is not None and stream is getattr(sys, f"__{name}__"):
            status = os.fstat(stream.fileno())
            file = status.st_dev, status.st_ino
            by_file[file] = by_file.get(file) or NonBlockingOutput(stream, describe_dropped)
            outputs[name] = by_file[file]
    for name, output in outputs.items():
        setattr(sys, name, output)
    try:
        yield
    finally:
        for name, output in outputs.items():
            if output.wait_until_written():
                setattr(sys, name, originals[name])
