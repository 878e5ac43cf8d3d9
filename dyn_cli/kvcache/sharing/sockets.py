"""The blocking sockets that carry KV blocks between workers.

The threads that use them share the GIL with the engine's scheduler. So one system call moves many
blocks, straight between the socket and the host tier.
"""

import socket
import ssl
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from urllib.parse import urlsplit

from dyn_cli.core.errors import LinkError
from dyn_cli.ipc.handshake import authenticate_client_blocking, authenticate_to_server_blocking
from dyn_cli.ipc.transport import LinkSettings, load_frontend_tls, load_worker_tls

STALL_TIMEOUT_S = 5
_CONNECT_TIMEOUT_S = 2
_MAX_VIEWS_PER_CALL = 1024  # Linux's IOV_MAX
_MAX_CONNECTIONS = 2048
_PATH_CHECK_INTERVAL_S = 1


class ThreadedListener:
    """Serves each connection of a listening socket on a thread of its own."""

    def __init__(self, listener: socket.socket, serve: Callable[[socket.socket], None]) -> None:
        self._listener = listener
        self._serve = serve
        self._vacancies = threading.Semaphore(_MAX_CONNECTIONS)
        threading.Thread(target=self._accept, name="dyn-kv-listener", daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # Unlike `close`, this ends the `accept`.
        self._listener.close()

    def _accept(self) -> None:
        while self._vacancies.acquire() and self._listener.fileno() >= 0:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # The listener is closing, or the process is out of descriptors.
                self._vacancies.release()
                time.sleep(0.1)
            else:
                threading.Thread(
                    target=self._run, args=(connection,), name="dyn-kv-sharing", daemon=True
                ).start()

    def _run(self, connection: socket.socket) -> None:
        try:
            with connection, suppress(LinkError, OSError):  # The other side counts the failure.
                self._serve(connection)
        finally:
            self._vacancies.release()


class ThreadedPathListener:
    """A `ThreadedListener` on a Unix socket that comes back if its file is deleted."""

    def __init__(self, path: str, serve: Callable[[socket.socket], None]) -> None:
        self._path = path
        self._serve = serve
        self._listener = self._listen()
        self._closed = threading.Event()
        threading.Thread(target=self._restore, name="dyn-kv-listener", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._listener.close()

    def _listen(self) -> ThreadedListener:
        bound = socket.create_server(self._path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        return ThreadedListener(bound, self._serve)

    def _restore(self) -> None:
        while not self._closed.wait(_PATH_CHECK_INTERVAL_S):
            if not Path(self._path).exists():
                with suppress(OSError):  # The launcher has not made the directory again yet.
                    previous, self._listener = self._listener, self._listen()
                    previous.close()


class PeerConnector:
    """Opens both ends of connections between peers. Over TCP they have the links' protection."""

    def __init__(self, links: LinkSettings | None) -> None:
        self._links = links
        self._client_tls = load_frontend_tls(links) if links and links.certfile else None
        self._server_tls = load_worker_tls(links) if links else None

    @contextmanager
    def connect(self, address: str) -> Iterator[socket.socket]:
        with ExitStack() as stack:
            if self._links is None:
                peer = stack.enter_context(socket.socket(socket.AF_UNIX))
                peer.settimeout(_CONNECT_TIMEOUT_S)
                peer.connect(address)
            else:
                url = urlsplit(address)
                if (url.scheme == "tls") != bool(self._client_tls):
                    raise LinkError("only one of the two workers uses TLS")
                endpoint = url.hostname, url.port or 0
                peer = stack.enter_context(socket.create_connection(endpoint, _CONNECT_TIMEOUT_S))
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                if self._client_tls:
                    peer = stack.enter_context(self._client_tls.wrap_socket(peer))
                authenticate_to_server_blocking(peer, self._links.secret)
            _limit_stalls(peer)
            yield peer

    @contextmanager
    def accept(self, peer: socket.socket) -> Iterator[socket.socket]:
        with ExitStack() as stack:
            if self._links:
                peer.settimeout(_CONNECT_TIMEOUT_S)
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                if self._server_tls:
                    peer = stack.enter_context(self._server_tls.wrap_socket(peer, server_side=True))
                authenticate_client_blocking(peer, self._links.secret)
            _limit_stalls(peer)
            yield peer


def send_views(peer: socket.socket, views: Sequence[memoryview]) -> None:
    if isinstance(peer, ssl.SSLSocket):
        _move_all(views, 1, lambda some: peer.send(some[0]))
    else:
        _move_all(views, _MAX_VIEWS_PER_CALL, peer.sendmsg)


def receive_into_views(peer: socket.socket, views: Sequence[memoryview]) -> None:
    if isinstance(peer, ssl.SSLSocket):
        _move_all(views, 1, lambda some: peer.recv_into(some[0]))
    else:
        flags = socket.MSG_WAITALL
        _move_all(views, _MAX_VIEWS_PER_CALL, lambda some: peer.recvmsg_into(some, 0, flags)[0])


def _move_all(
    views: Sequence[memoryview], views_per_call: int, move: Callable[[list[memoryview]], int]
) -> None:
    """Call `move` with the views that are left, until it has handled every byte."""
    pending = deque(views)
    while pending:
        num_bytes = move(list(islice(pending, views_per_call)))
        if not num_bytes:
            raise LinkError("the connection closed")
        while pending and num_bytes >= len(pending[0]):
            num_bytes -= len(pending.popleft())
        if num_bytes:
            pending[0] = pending[0][num_bytes:]


def _limit_stalls(peer: socket.socket) -> None:
    if isinstance(peer, ssl.SSLSocket):
        peer.settimeout(STALL_TIMEOUT_S)
        return
    # Python's own timeout would make the socket non-blocking, and each call would move little.
    peer.setblocking(True)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        peer.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", STALL_TIMEOUT_S, 0))
