"""The scheduler's end of its sockets to the ranks. `protocol` describes the messages."""

import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from dyn_cli.core.errors import ErrorInfo, LinkError
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.ipc.channel import encode_frame, receive_blocking
from dyn_cli.kvcache.offload.host_memory import SharedHostBuffer
from dyn_cli.kvcache.offload.protocol import (
    HostAllocation,
    RankLayout,
    TransferResult,
    get_rank_address,
)

_CONNECT_INTERVAL_S = 0.02


class RankConnections:
    """Connections to the tensor- and pipeline-parallel ranks of one data-parallel rank.

    The waits during startup have no timeout, because the launcher's startup timeout covers them.
    """

    def __init__(self, config: OffloadConfig, dp_rank: int, num_ranks: int) -> None:
        """Wait until every rank has started and sent its layout."""
        addresses = (get_rank_address(config, dp_rank, rank) for rank in range(num_ranks))
        self._sockets = [_connect_when_listening(address) for address in addresses]
        self.layouts: list[RankLayout] = [
            receive_blocking(sock, RankLayout) for sock in self._sockets
        ]
        self._lock = threading.Lock()
        self._partial_results: dict[int, list[TransferResult]] = {}  # by transfer number

    def share_host_memory(
        self, buffer: SharedHostBuffer, host_blocks: int, disk_blocks: int
    ) -> None:
        """Send the buffer to the ranks, and wait until each has mapped its region."""
        for sock, offset in zip(self._sockets, buffer.region_offsets, strict=True):
            # A descriptor can only be sent along with at least one byte of data.
            socket.send_fds(sock, [b"m"], [buffer.descriptor])
            sock.sendall(encode_frame(HostAllocation(host_blocks, disk_blocks, offset)))
        for sock in self._sockets:
            failure = receive_blocking(sock, ErrorInfo | None)
            if failure:
                raise failure.to_error()

    def start_receiving(self, on_result: Callable[[TransferResult], None]) -> None:
        """Call `on_result` on a background thread whenever all ranks have ended a transfer."""
        for sock in self._sockets:
            threading.Thread(
                target=self._receive_results,
                args=(sock, on_result),
                name="dyn-kv-results",
                daemon=True,
            ).start()

    def close(self) -> None:
        for sock in self._sockets:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)  # unlike `close`, this wakes the receiving thread
            sock.close()

    def _receive_results(
        self, sock: socket.socket, on_result: Callable[[TransferResult], None]
    ) -> None:
        with suppress(LinkError, OSError):  # the engine notices a dead rank by itself
            while True:
                result: TransferResult = receive_blocking(sock, TransferResult)
                with self._lock:
                    results = self._partial_results.setdefault(result.number, [])
                    results.append(result)
                    if len(results) == len(self._sockets):
                        del self._partial_results[result.number]
                        on_result(_merge_results(results))


def _merge_results(results: Sequence[TransferResult]) -> TransferResult:
    """Combine the ranks' results: all must succeed, and the slowest gives the time."""
    ok, seconds = all(result.ok for result in results), max(result.seconds for result in results)
    return TransferResult(results[0].number, ok, seconds)


def _connect_when_listening(address: str) -> socket.socket:
    while True:
        sock = socket.socket(socket.AF_UNIX)
        if sock.connect_ex(address) == 0:
            return sock
        sock.close()
        time.sleep(_CONNECT_INTERVAL_S)
