"""The leader's links to the ranks that move its bytes."""

import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from dyn_cli.core.errors import ErrorInfo, LinkError
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.ipc.channel import encode_frame, receive_blocking
from dyn_cli.kvcache.offload.host_memory import SharedHostBuffer
from dyn_cli.kvcache.offload.protocol import Done, HostAllocation, RankReport, rank_address

_CONNECT_INTERVAL_S = 0.02


class Ranks:
    """Its waits end with the launcher's deadline for the start."""

    def __init__(self, offload: OffloadConfig, dp_rank: int, count: int) -> None:
        self._links = [_connect(rank_address(offload, dp_rank, rank)) for rank in range(count)]
        self.reports: list[RankReport] = [
            receive_blocking(link, RankReport) for link in self._links
        ]
        self._lock = threading.Lock()
        self._partial: dict[int, list[Done]] = {}

    def grant(self, slab: SharedHostBuffer, host_blocks: int, disk_blocks: int) -> None:
        """Returns once every rank has mapped its region."""
        for link, offset in zip(self._links, slab.offsets, strict=True):
            socket.send_fds(link, [b"m"], [slab.descriptor])
            link.sendall(encode_frame(HostAllocation(host_blocks, disk_blocks, offset)))
        for link in self._links:
            if failure := receive_blocking(link, ErrorInfo | None):
                raise failure.error()

    def listen(self, on_done: Callable[[Done], None]) -> None:
        """Calls it, on a thread, for each transfer that all ranks have ended."""
        for link in self._links:
            threading.Thread(
                target=self._follow, args=(link, on_done), name="dyn-leader", daemon=True
            ).start()

    def close(self) -> None:
        for link in self._links:
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
            link.close()

    def _follow(self, link: socket.socket, on_done: Callable[[Done], None]) -> None:
        with suppress(LinkError, OSError):  # the engine notices a dead rank by itself
            while True:
                done: Done = receive_blocking(link, Done)
                with self._lock:
                    (parts := self._partial.setdefault(done.number, [])).append(done)
                    if len(parts) == len(self._links):
                        on_done(_joined(self._partial.pop(done.number)))


def _joined(parts: Sequence[Done]) -> Done:
    return Done(parts[0].number, all(p.ok for p in parts), max(p.seconds for p in parts))


def _connect(address: str) -> socket.socket:
    while (link := socket.socket(socket.AF_UNIX)).connect_ex(address):
        link.close()
        time.sleep(_CONNECT_INTERVAL_S)
    return link
