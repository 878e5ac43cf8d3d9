"""Host tiers that pull from each other over loopback, without an engine."""

from contextlib import closing, contextmanager
from unittest.mock import Mock

from dyn_cli.ipc.transport import LinkSettings, bind
from dyn_cli.kvcache.offload.host_memory import SharedHostBuffer
from dyn_cli.kvcache.offload.host_tier import HostTier
from dyn_cli.kvcache.offload.tiers import OffloadTiers
from dyn_cli.kvcache.sharing.peers import SharedHostTier
from dyn_cli.kvcache.sharing.protocol import HoldBlocks
from dyn_cli.kvcache.sharing.sockets import PeerConnector, ThreadedListener

SECRET = "sixteen or more characters"


@contextmanager
def open_peer(num_blocks, rank_bytes=(64, 32), *, space=b"same", secret=SECRET, **tls):
    """Yield a `SharedHostTier`, and the address at which it serves."""
    links, publisher = LinkSettings(secret=secret, host="127.0.0.1", port=0, **tls), Mock()
    with closing(SharedHostBuffer(num_blocks, rank_bytes)) as buffer:
        tiers = OffloadTiers(HostTier(num_blocks), buffer, None, publisher)
        peer, listener = SharedHostTier(tiers, publisher, PeerConnector(links), space), bind(links)
        with closing(ThreadedListener(listener, peer.serve_peer)):
            yield peer, links.format_address(listener.getsockname()[1])


def make_keys(num_blocks, name="a"):
    """Return the keys of one prompt's blocks."""
    return HoldBlocks([f"{name}{n}".encode() for n in range(num_blocks)]).list_keys()


def save_blocks(peer, keys, make_bytes):
    """Fill a block for each key, with `make_bytes(size)` for each rank's part."""
    with peer.tiers.changed:
        for key in keys:
            block = peer.tiers.allocate_for_save(*key)
            for view in peer.tiers.list_views([block]):
                view[:] = make_bytes(len(view))
            peer.tiers.finish_filling([block], ok=True)
