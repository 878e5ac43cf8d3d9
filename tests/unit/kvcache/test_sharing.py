"""Pulls between two host tiers over TCP."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import trustme

from dyn_cli.ipc.channel import encode_frame, receive_blocking
from dyn_cli.kvcache.sharing.protocol import BlockOffer, BlockRequest
from tests.support.peers import make_keys, open_peer, save_blocks
from tests.support.server import wait_until

KEYS = make_keys(1500)  # more parts than one system call takes


def read_blocks(peer, keys):
    blocks = filter(None, (peer.tiers.host.get(key.hash) for key in keys))
    return [bytes(view) for view in peer.tiers.list_views(blocks)]


def pull(peer, keys, address):
    with peer.hold_pulled(keys, address) as num_pulled:
        return num_pulled


@pytest.fixture(params=["tcp", "tls"])
def transport(request, tmp_path):
    if request.param == "tcp":
        return {}
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "worker.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    return {"certfile": str(pem), "cafile": str(ca)}


def test_a_pull_brings_the_bytes_of_the_blocks_that_the_peer_has(transport):
    with (
        open_peer(1500, **transport) as (source, address),
        open_peer(1500, **transport) as (own, _),
    ):
        save_blocks(source, KEYS[:1400], Random(0).randbytes)
        assert pull(own, KEYS[:100], address) == 100
        assert pull(own, KEYS, address) == 1300
        assert read_blocks(own, KEYS) == read_blocks(source, KEYS)
        wait_until(lambda: own.tiers.host.num_pinned == source.tiers.host.num_pinned == 0)


def test_concurrent_pulls_of_one_prefix_fetch_each_block_once():
    with open_peer(1500) as (source, address), open_peer(6000) as (own, _):
        save_blocks(source, KEYS, Random(0).randbytes)
        with ThreadPoolExecutor(4) as threads:
            assert sum(threads.map(lambda _: pull(own, KEYS, address), range(4))) == 1500
        assert read_blocks(own, KEYS) == read_blocks(source, KEYS)


def test_a_small_tier_takes_the_start_of_the_prefix():
    with open_peer(1500) as (source, address), open_peer(10) as (own, _):
        save_blocks(source, KEYS, Random(0).randbytes)
        assert pull(own, KEYS, address) == 10
        assert read_blocks(own, KEYS) == read_blocks(source, KEYS[:10])


@pytest.mark.parametrize(
    ("difference", "message"),
    [({"space": b"other"}, "weights or its KV layout"), ({"secret": "x" * 20}, "secret")],
)
def test_an_unlike_peer_gets_nothing(difference, message, caplog):
    with open_peer(4) as (source, address), open_peer(4, **difference) as (own, _):
        save_blocks(source, KEYS[:4], bytes)
        assert pull(own, KEYS[:4], address) == 0
        assert read_blocks(own, KEYS) == []
    assert message in caplog.text


def test_a_pull_that_breaks_off_keeps_no_block():
    with open_peer(4) as (own, _), socket.create_server(("127.0.0.1", 0)) as listener:

        def send_half():
            with listener.accept()[0] as connection, own.connector.accept(connection) as peer:
                receive_blocking(peer, BlockRequest)
                peer.sendall(encode_frame(BlockOffer(4)) + bytes(200))

        threading.Thread(target=send_half).start()
        assert pull(own, KEYS[:4], f"tcp://127.0.0.1:{listener.getsockname()[1]}") == 0
        assert (read_blocks(own, KEYS), own.tiers.host.num_pinned) == ([], 0)
