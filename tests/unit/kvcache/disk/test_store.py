"""The disk format, and how the store copes with sharing, damage and crashes.

In these tests each letter of a string is one block, and a block's key is the prefix up to it.
"""

import errno
import hashlib
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest

from dyn_cli.kvcache.disk import block_file
from dyn_cli.kvcache.disk import store as store_module
from dyn_cli.kvcache.disk.block_file import NO_HASH, BlockHeader, DamagedBlock
from dyn_cli.kvcache.disk.filesystem import lock_directory, write_file
from dyn_cli.kvcache.disk.identity import compute_space_id
from dyn_cli.kvcache.disk.index import compute_footprint
from dyn_cli.kvcache.disk.store import DiskStore

SPACE = b"s" * 16
PAYLOAD_BYTES = 96


def make_key(prefix):
    return prefix.encode().ljust(16, b".") if prefix else NO_HASH


def make_id(prefix):
    return SPACE, make_key(prefix)


def write_prompt(store, prompt, limit_blocks=100):
    limit_bytes = limit_blocks * compute_footprint(PAYLOAD_BYTES)
    for end in range(1, len(prompt) + 1):
        key, parent = make_key(prompt[:end]), make_key(prompt[: end - 1])
        header = BlockHeader(SPACE, key, parent, NO_HASH, PAYLOAD_BYTES)
        payload = [memoryview(key * (PAYLOAD_BYTES // len(key)))]
        if not store.write_block(header, payload, {"engine": "test"}, limit_bytes):
            return


def list_prefixes(store):
    """Return the prefixes that have a file, and check that the index has as many blocks."""
    keys = {bytes.fromhex(path.stem) for path in store.root.glob(f"{SPACE.hex()}/*.kv")}
    assert sum(usage.blocks for usage in store.list_spaces()) == len(keys)
    return sorted(key.rstrip(b".").decode() for key in keys)


@pytest.fixture
def store(tmp_path):
    with closing(DiskStore(tmp_path)) as store:
        yield store


def test_a_block_file_in_the_documented_version_1_format_is_read(store):
    """Users' stored blocks must open in every later release, so this test may never change."""
    about = {"engine": "sim", "block_size": 16, "ranks": ["hashes"]}
    text = b'{"block_size":16,"engine":"sim","ranks":["hashes"]}'
    space = hashlib.sha256(text).digest()[:16]
    fields = b"DYNKV\0\0\1" + space + b"k" * 16 + b"p" * 16 + b"l" * 16 + (3).to_bytes(8, "little")
    path = store.root.parent / "dyn-kv-v1" / space.hex() / f"{'6b' * 16}.kv"
    path.parent.mkdir(parents=True)
    path.write_bytes(fields + hashlib.sha256(fields + b"abc").digest() + b"abc")

    assert store.poll_changes(compute_space_id(about)).router_hashes == {b"k" * 16: b"l" * 16}
    parts = [memoryview(bytearray(size)) for size in (1, 2)]
    block_file.read_payload(store.get_path((space, b"k" * 16)), parts)
    assert parts == [b"a", b"bc"]


def test_any_change_to_a_block_file_is_detected(store):
    write_prompt(store, "ab")
    path = store.get_path(make_id("a"))
    good, another_block = path.read_bytes(), store.get_path(make_id("ab")).read_bytes()
    flipped = (good[:n] + bytes([good[n] ^ 1]) + good[n + 1 :] for n in range(len(good)))
    truncated = (good[:n] for n in range(len(good)))
    for bad in (*flipped, *truncated, good + b"\0", another_block):
        path.unlink()  # ext4 flushes a file that is truncated and rewritten, which is slow
        path.write_bytes(bad)
        with pytest.raises(DamagedBlock):
            block_file.read_payload(path, [memoryview(bytearray(PAYLOAD_BYTES))])
    assert store.discard_if_damaged(make_id("a"))
    assert not store.discard_if_damaged(make_id("ab"))
    assert list_prefixes(store) == ["ab"]


def test_eviction_takes_the_end_of_the_least_recently_used_prompt(store):
    for prompt in ("abc", "xy"):
        write_prompt(store, prompt)
    store.touch([make_id("abc")])
    write_prompt(store, "123", limit_blocks=5)
    assert list_prefixes(store) == ["1", "12", "123", "a", "ab"]


def test_a_prompt_beyond_the_limit_does_not_evict_its_own_prefix(store):
    for prompt in ("ab", "1234567"):
        write_prompt(store, prompt, limit_blocks=5)
    assert list_prefixes(store) == ["1", "12", "123", "1234", "12345"]


def test_a_block_larger_than_the_limit_evicts_nothing(store):
    write_prompt(store, "ab")
    write_prompt(store, "x", limit_blocks=0)
    assert list_prefixes(store) == ["a", "ab"]


def test_writers_share_the_limit_and_learn_of_each_others_blocks(store, tmp_path):
    def write_prompts(letter):
        with closing(DiskStore(tmp_path)) as own_store:
            for n in range(10):
                write_prompt(own_store, f"{letter}{n}xyz", limit_blocks=12)

    known = store.poll_changes(SPACE).router_hashes
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write_prompts, "abcd"))
    prefixes = list_prefixes(store)
    assert len(prefixes) == 12
    known |= store.poll_changes(SPACE).router_hashes
    assert {key for key in known if known[key] is not None} == set(map(make_key, prefixes))


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOSPC], ids=errno.errorcode.get)
def test_a_failed_write_leaves_nothing_behind(store, monkeypatch, number):
    def write_half_and_fail(path, parts):
        path.write_bytes(b"half")
        raise OSError(number, os.strerror(number))

    write_prompt(store, "a")
    monkeypatch.setattr(store_module, "write_file", write_half_and_fail)
    for attempt in (lambda: write_prompt(store, "ab"), store.check_writable):
        with pytest.raises(OSError, match=os.strerror(number)):
            attempt()
    assert list_prefixes(store) == ["a"]
    assert not (store.root / "draft").exists()


def test_on_a_full_disk_new_blocks_replace_old_ones(store, monkeypatch):
    def write_at_most_three_blocks(path, parts):
        if len(list(store.root.rglob("*.kv"))) >= 3:
            raise OSError(errno.ENOSPC, "full")
        write_file(path, parts)

    monkeypatch.setattr(store_module, "write_file", write_at_most_three_blocks)
    for prompt in ("abc", "xy"):
        write_prompt(store, prompt)
    assert list_prefixes(store) == ["a", "x", "xy"]


def test_waiting_for_the_lock_times_out(store, monkeypatch):
    write_prompt(store, "a")
    monkeypatch.setattr(store_module, "_LOCK_TIMEOUT_S", 0.01)
    with lock_directory(store.root, 1), pytest.raises(TimeoutError, match="another process holds"):
        write_prompt(store, "b")


def test_a_killed_writer_loses_only_the_block_that_it_was_writing(store, tmp_path):
    die_while_writing = f"""
import os, signal
from dyn_cli.kvcache.disk import block_file, store

def write_header_and_die(path, parts):
    path.write_bytes(parts[0])
    os.kill(os.getpid(), signal.SIGKILL)

store.write_file = write_header_and_die
header = block_file.BlockHeader(*{make_id("abc")}, {make_key("ab")}, {NO_HASH}, 1)
store.DiskStore({str(tmp_path)!r}).write_block(header, [b"x"], {{}}, 2**20)
"""
    write_prompt(store, "ab")
    assert subprocess.run([sys.executable, "-c", die_while_writing]).returncode == -signal.SIGKILL
    is_damaged = [store.discard_if_damaged(make_id(prefix)) for prefix in ("a", "ab", "abc")]
    assert is_damaged == [False, False, True]
    write_prompt(store, "abc")
    assert list_prefixes(store) == ["a", "ab", "abc"]


@pytest.mark.parametrize(
    "damage",
    [os.unlink, lambda path: path.write_bytes(b"rubbish" * 999)],
    ids=["deleted", "corrupt"],
)
def test_a_lost_index_is_rebuilt_from_the_files(store, damage):
    write_prompt(store, "abc")
    store.close()
    damage(store.root / "index.sqlite")
    write_prompt(store, "x", limit_blocks=3)
    assert list_prefixes(store) == ["a", "ab", "x"]


def test_reconcile_indexes_valid_files_that_have_no_row_and_deletes_damaged_ones(store):
    write_prompt(store, "abc")
    files = {path: path.read_bytes() for path in store.root.rglob("*.kv")}
    store.clear()
    write_prompt(store, "a")
    for path, contents in files.items():
        path.write_bytes(contents)
    store.get_path(make_id("abc")).write_bytes(b"torn")
    store.reconcile()
    assert list_prefixes(store) == ["a", "ab"]


def test_the_directory_may_be_deleted_under_a_running_writer(store):
    write_prompt(store, "ab")
    store.poll_changes(SPACE)
    shutil.rmtree(store.root)
    assert store.poll_changes(SPACE) == ({}, True)
    write_prompt(store, "x")
    assert list_prefixes(store) == ["x"]


def test_other_users_cannot_access_any_file(store, tmp_path):
    write_prompt(store, "ab")
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_evicting_and_clearing_delete_only_the_stores_own_files(store, tmp_path):
    write_prompt(store, "ab")
    user_files = [tmp_path / "a.kv", store.root / "notes", store.root / SPACE.hex() / "mine.txt"]
    for path in user_files:
        path.write_text("mine")
    named_like_a_block = store.get_path(make_id("directory"))
    named_like_a_block.mkdir()
    write_prompt(store, "x", limit_blocks=1)
    store.clear()
    assert not any(path.is_file() for path in store.root.rglob("*.kv"))
    assert all(path.exists() for path in (*user_files, named_like_a_block))


@pytest.mark.parametrize("size", [0, 100, 4096])
def test_the_index_may_be_truncated_under_a_running_writer(store, size):
    write_prompt(store, "ab")
    store.poll_changes(SPACE)
    assert not any(str(store.root) in region.path for region in psutil.Process().memory_maps())
    for path in store.root.glob("index.sqlite*"):
        os.truncate(path, size)
    with suppress(*store_module.DISK_ERRORS):  # the write that finds the damage may fail
        write_prompt(store, "x")
    write_prompt(store, "x")
    assert list_prefixes(store) == ["a", "ab", "x"]


def test_an_index_that_an_earlier_release_has_open_can_be_shared(store):
    write_prompt(store, "a")
    store.close()
    with closing(sqlite3.connect(store.root / "index.sqlite")) as earlier:
        earlier.execute("PRAGMA journal_mode = WAL")
        earlier.execute("SELECT * FROM total").fetchall()
        write_prompt(store, "ab")
        assert earlier.execute("SELECT count(*) FROM blocks").fetchone() == (2,)
