"""Carries out a worker's commands to share one rank's host tier with its peers."""

import socket
from collections.abc import Mapping
from contextlib import ExitStack

from dyn_cli.core.errors import ConfigError, ErrorInfo
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.ipc.channel import encode_frame, receive_blocking
from dyn_cli.ipc.transport import LinkSettings, bind
from dyn_cli.kvcache.disk.identity import compute_space_id
from dyn_cli.kvcache.events.publisher import TierEventPublisher
from dyn_cli.kvcache.offload.tiers import OffloadTiers
from dyn_cli.kvcache.sharing.peers import SharedHostTier
from dyn_cli.kvcache.sharing.protocol import (
    HoldBlocks,
    SharingStarted,
    StartSharing,
    get_command_address,
)
from dyn_cli.kvcache.sharing.sockets import PeerConnector, ThreadedListener, ThreadedPathListener


class SharingService:
    """Takes each command on a connection of its own, so no hold can outlive its request."""

    _shared: SharedHostTier

    def __init__(
        self,
        config: OffloadConfig,
        dp_rank: int,
        layout: Mapping[str, object],
        tiers: OffloadTiers,
        publisher: TierEventPublisher,
    ) -> None:
        self._description = config.identity | {name: str(value) for name, value in layout.items()}
        self._peer_path = config.path(f"peer-{dp_rank}")
        self._tiers = tiers
        self._publisher = publisher
        self._listeners = ExitStack()
        commands = ThreadedPathListener(get_command_address(config, dp_rank), self._serve_worker)
        self._listeners.callback(commands.close)

    def close(self) -> None:
        self._listeners.close()

    def _serve_worker(self, worker: socket.socket) -> None:
        command = receive_blocking(worker, StartSharing | HoldBlocks)
        if isinstance(command, StartSharing):
            worker.sendall(encode_frame(self._start(command.links)))
            return
        with ExitStack() as hold:
            keys, num_pulled = command.list_keys(), 0
            if command.peer:
                num_pulled = hold.enter_context(self._shared.hold_pulled(keys, command.peer))
            else:
                hold.enter_context(self._shared.hold_present(keys))
            worker.sendall(encode_frame(num_pulled))
            worker.recv(1)  # This returns when the worker closes the connection.

    def _start(self, links: LinkSettings | None) -> tuple[SharingStarted | None, ErrorInfo | None]:
        try:
            connector = PeerConnector(links)
            listener = bind(links) if links else None
        except ConfigError as error:
            return None, ErrorInfo.from_error(error)
        space = compute_space_id(self._description)
        self._shared = SharedHostTier(self._tiers, self._publisher, connector, space)
        address, serve = self._peer_path, self._shared.serve_peer
        if links and listener:
            address = links.format_address(listener.getsockname()[1])
            self._listeners.callback(ThreadedListener(listener, serve).close)
        else:
            self._listeners.callback(ThreadedPathListener(address, serve).close)
        return SharingStarted(address, self._description), None
