"""Clients that keep asking while something happens to the server."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.server import text_of


@contextmanager
def under_load(server):
    done, asked = threading.Event(), {"model": "red", "ignore_eos": True, "max_tokens": 80}

    def ask():
        with server.stream(**asked) as events:
            return text_of(events)

    def client():
        texts = {ask()}
        while not done.is_set():
            texts.add(ask())
        return texts

    expected = ask()
    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(client) for _ in range(4)]
        try:
            yield
        finally:
            done.set()
    assert [client.result() for client in clients] == [{expected}] * 4
