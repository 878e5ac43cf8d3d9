"""The store of responses, against a plain dictionary of whole conversations."""

import random

from dyn_cli.ipc.response_store import ResponseKey, StoredResponse
from dyn_cli.launcher.response_store import ResponseStore

KIB = 2**10


def key(name, api_key_index=0):
    return ResponseKey(api_key_index, str(name))


def response(*items):
    return StoredResponse(b"{}", list(items), len(items) - 1)


def load(store, name):
    return store.load(key(name), with_items=True)


def test_a_conversation_takes_linear_memory():
    store, items, sizes = ResponseStore(2**30, 60), [], []
    for turn in range(200):
        items.append(b"%1024d" % turn)
        assert store.save(key(turn), response(*items))
        sizes.append(store.num_bytes)
    assert sizes == [sizes[0] * turns for turns in range(1, 201)]
    assert load(store, 99) == response(*items[:100])


def test_the_oldest_response_is_evicted_and_a_later_turn_keeps_its_history():
    store = ResponseStore(35 * KIB, 60)
    first, second, other, last = (bytes([n]) * 10 * KIB for n in range(4))
    for name, items in enumerate([[first], [other], [first, second], [last]]):
        assert store.save(key(name), response(*items))
    kept = [load(store, name) for name in range(4)]
    assert kept == [None, None, response(first, second), response(last)]


def test_a_response_that_is_larger_than_the_store_evicts_nothing():
    store = ResponseStore(10 * KIB, 60)
    store.save(key("small"), response(b"a"))
    assert not store.save(key("large"), response(bytes(10 * KIB)))
    assert (load(store, "small"), load(store, "large")) == (response(b"a"), None)


def test_a_response_expires_and_frees_its_memory():
    now = 0
    store = ResponseStore(2**20, 60, clock=lambda: now)
    store.save(key("old"), response(b"a"))
    now = 59
    store.save(key("new"), response(b"a", b"b"))
    assert load(store, "old")
    now = 60
    assert (load(store, "old"), load(store, "new")) == (None, response(b"a", b"b"))
    now = 119
    store.remove_expired()
    assert store.num_bytes == 0


def test_random_saves_and_deletes_match_a_dictionary():
    rng, store, expected = random.Random(0), ResponseStore(2**30, 60), {}
    for n in range(2000):
        if rng.random() < 0.6:
            name = key(n, api_key_index=rng.randrange(2))
            expected[name] = response(*rng.choices([b"a", b"b"], k=rng.randint(1, 6)))
            store.save(name, expected[name])
        else:
            name = key(rng.randrange(n + 1), api_key_index=rng.randrange(2))
            assert store.delete(name) == bool(expected.pop(name, None))
    for name, saved in expected.items():
        assert store.load(name, with_items=True) == saved
        assert store.delete(name)
    assert store.num_bytes == 0
