"""The disk format, and what sharing, damage and crashes do to it."""

import errno
import hashlib
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from dyn_cli.kvcache.disk import block_file, writing
from dyn_cli.kvcache.disk import store as folder_module
from dyn_cli.kvcache.disk.access import lock_directory
from dyn_cli.kvcache.disk.block_file import NO_HASH, Damaged, Header
from dyn_cli.kvcache.disk.identity import compute_space_id, compute_weights_digest
from dyn_cli.kvcache.disk.index import footprint
from dyn_cli.kvcache.disk.store import DiskStore

SPACE = b"s" * 16
SIZE = 96


def key(prefix):
    return prefix.encode().ljust(16, b".") if prefix else NO_HASH


def store(folder, chain, limit=100):
    """A block's key is its prefix here."""
    for end in range(1, len(chain) + 1):
        header = Header(SPACE, key(chain[:end]), key(chain[: end - 1]), NO_HASH, SIZE)
        payload = [memoryview(header.key * (SIZE // 16))]
        if not folder.store(header, payload, {"engine": "test"}, limit * footprint(SIZE)):
            return


def held(folder):
    """By its files, with which the index must agree."""
    keys = {bytes.fromhex(path.stem) for path in folder.root.glob(f"{SPACE.hex()}/*.kv")}
    assert sum(usage.blocks for usage in folder.usage()) == len(keys)
    return " ".join(sorted(found.rstrip(b".").decode() for found in keys))


@pytest.fixture
def folder(tmp_path):
    with closing(DiskStore(tmp_path)) as folder:
        yield folder


def test_version_1_as_documented(folder):
    """What users have stored must open in every later release, so this may never change."""
    about = {"engine": "sim", "block_size": 16, "ranks": ["hashes"]}
    text = b'{"block_size":16,"engine":"sim","ranks":["hashes"]}'
    space = hashlib.sha256(text).digest()[:16]
    fields = b"DYNKV\0\0\1" + space + b"k" * 16 + b"p" * 16 + b"l" * 16 + (3).to_bytes(8, "little")
    path = folder.root.parent / "dyn-kv-v1" / space.hex() / f"{'6b' * 16}.kv"
    path.parent.mkdir(parents=True)
    path.write_bytes(fields + hashlib.sha256(fields + b"abc").digest() + b"abc")

    assert folder.changes(compute_space_id(about)).labels == {b"k" * 16: b"l" * 16}
    parts = [memoryview(bytearray(size)) for size in (1, 2)]
    block_file.read(folder.path((space, b"k" * 16)), parts)
    assert parts == [b"a", b"bc"]


def test_any_change_to_a_file_is_noticed(folder):
    store(folder, "ab")
    path, other = (folder.path((SPACE, key(name))) for name in ("a", "ab"))
    good = path.read_bytes()
    flipped = (good[:n] + bytes([good[n] ^ 1]) + good[n + 1 :] for n in range(len(good)))
    for bad in (*flipped, *(good[:n] for n in range(len(good))), good + b"\0", other.read_bytes()):
        path.write_bytes(bad)
        with pytest.raises(Damaged):
            block_file.read(path, [memoryview(bytearray(SIZE))])
    assert folder.discard_if_damaged((SPACE, key("a")))
    assert not folder.discard_if_damaged((SPACE, key("ab")))
    assert held(folder) == "ab"


def test_eviction_takes_the_tail_of_the_least_recently_used_chain(folder):
    for chain in ("abc", "xy"):
        store(folder, chain)
    folder.touch([(SPACE, key("abc"))])
    store(folder, "123", limit=5)
    assert held(folder) == "1 12 123 a ab"
    store(folder, "1234567", limit=5)
    assert held(folder) == "1 12 123 1234 12345"


def test_writers_share_the_limit_and_learn_of_each_other(folder, tmp_path):
    def write(letter):
        with closing(DiskStore(tmp_path)) as own:
            for n in range(10):
                store(own, f"{letter}{n}xyz", limit=12)

    known = folder.changes(SPACE).labels
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, "abcd"))
    assert len(held(folder).split()) == 12
    known |= folder.changes(SPACE).labels
    assert {k for k, label in known.items() if label} == set(map(key, held(folder).split()))


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOSPC])
def test_a_failed_write_leaves_nothing_behind(folder, monkeypatch, number):
    def fail(path, parts):
        path.write_bytes(b"half")
        raise OSError(number, os.strerror(number))

    store(folder, "a")
    monkeypatch.setattr(writing, "write", fail)
    for attempt in (lambda: store(folder, "ab"), folder.probe):
        with pytest.raises(OSError, match=os.strerror(number)):
            attempt()
    assert held(folder) == "a"
    assert not (folder.root / "draft").exists()


def test_on_a_full_disk_new_blocks_replace_old_ones(folder, monkeypatch):
    def write_if_room(path, parts, write=writing.write):
        if len(list(folder.root.rglob("*.kv"))) >= 3:
            raise OSError(errno.ENOSPC, "full")
        write(path, parts)

    monkeypatch.setattr(writing, "write", write_if_room)
    for chain in ("abc", "xy"):
        store(folder, chain)
    assert held(folder) == "a x xy"


def test_nobody_waits_for_the_lock_for_ever(folder, monkeypatch):
    store(folder, "a")
    monkeypatch.setattr(folder_module, "_LOCK_TIMEOUT_S", 0.01)
    with lock_directory(folder.root, 1), pytest.raises(TimeoutError, match="holds its lock"):
        store(folder, "b")


def test_a_writer_that_is_killed_loses_only_that_block(folder, tmp_path):
    code = f"""
import os
from tests.kvcache.test_folder import Folder, store, writing
store(folder := Folder({str(tmp_path)!r}), "ab")
writing.write = lambda path, parts: (path.write_bytes(parts[0]), os.kill(os.getpid(), 9))
store(folder, "abc")
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert [folder.discard_if_damaged((SPACE, key(k))) for k in ("a", "ab", "abc")] == [0, 0, 1]
    store(folder, "abc")
    assert held(folder) == "a ab abc"


@pytest.mark.parametrize("harm", [os.unlink, lambda path: path.write_bytes(b"rubbish" * 999)])
def test_the_index_is_rebuilt_from_the_files(folder, harm):
    store(folder, "abc")
    folder.close()
    harm(folder.root / "index.sqlite")
    store(folder, "x", limit=3)
    assert held(folder) == "a ab x"


def test_it_may_be_deleted_under_a_running_writer(folder):
    store(folder, "ab")
    folder.changes(SPACE)
    shutil.rmtree(folder.root)
    assert folder.changes(SPACE) == ({}, True)
    store(folder, "x")
    assert held(folder) == "x"


def test_all_is_private_and_only_its_own_files_are_deleted(folder, tmp_path):
    store(folder, "ab")
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))
    others = [tmp_path / "a.kv", folder.root / "notes", folder.root / SPACE.hex() / "mine.txt"]
    for path in others:
        path.write_text("mine")
    others.append(folder.path((SPACE, key("folder"))))
    others[-1].mkdir()
    store(folder, "x", limit=1)
    folder.clear()
    assert not any(path.is_file() for path in folder.root.rglob("*.kv"))
    assert all(path.exists() for path in others)


def test_weights_are_known_by_their_bytes_alone(tmp_path):
    (first := tmp_path / "first").mkdir()
    (weights := first / "model.safetensors").write_bytes(b"1" * 100)
    before = compute_weights_digest(first, str(tmp_path))
    (shutil.copytree(first, tmp_path / "second") / "README.md").write_text("A copy.")
    assert compute_weights_digest(tmp_path / "second", str(tmp_path)) == before

    stat = weights.stat()
    while weights.stat().st_ctime_ns == stat.st_ctime_ns:  # the clock is coarse
        weights.write_bytes(b"1" * 50 + b"2" + b"1" * 49)
        os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert compute_weights_digest(first, str(tmp_path)) != before
