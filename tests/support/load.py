"""Clients that keep sending requests while a test disturbs the server."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.server import join_text


@contextmanager
def under_load(server):
    """Stream from four clients during the block, and check that every response was complete."""
    done, fields = threading.Event(), {"model": "red", "ignore_eos": True, "max_tokens": 80}

    def stream_text():
        with server.stream(**fields) as events:
            return join_text(events)

    def run_client():
        texts = {stream_text()}
        while not done.is_set():
            texts.add(stream_text())
        return texts

    expected = stream_text()
    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(run_client) for _ in range(4)]
        try:
            yield
        finally:
            done.set()
    assert [client.result() for client in clients] == [{expected}] * 4
