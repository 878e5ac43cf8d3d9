"""A leader with real movers, under an engine that these tests play."""

import socket
import tempfile
import threading
from contextlib import ExitStack, closing, contextmanager
from random import Random

import pytest

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.kv_offload import OffloadConfig, TierCapacity, TierReport
from dyn_cli.ipc.channel import receive_blocking
from dyn_cli.kvcache.disk import block_file
from dyn_cli.kvcache.disk import tier as disk_tier
from dyn_cli.kvcache.offload.startup import open_offload_scheduler
from dyn_cli.kvcache.offload.transfer_worker import TransferWorker
from tests.support.server import wait_until

BLOCK = 4
BYTES_BY_RANK = (24, 40)
TEN = list(range(10 * BLOCK + 1))


class Cache:
    def __init__(self, block_bytes):
        self.block_bytes, self.layout = block_bytes, f"{block_bytes} bytes"
        self.blocks = {}
        self.may_save = threading.Event()
        self.may_save.set()

    def attach(self, host):
        size = self.block_bytes
        self.slots = [host[n : n + size] for n in range(0, len(host), size)]

    def load(self, blocks, slots):
        self.blocks |= {b: bytes(self.slots[s]) for b, s in zip(blocks, slots, strict=True)}
        return lambda: None

    def save(self, blocks, slots):
        def copy():
            assert self.may_save.wait(60)
            for block, slot in zip(blocks, slots, strict=True):
                self.slots[slot][:] = self.blocks[block]

        return copy

    def kv(self, tokens, position):
        return Random(repr(tokens[: (position + 1) * BLOCK])).randbytes(self.block_bytes)


class Engine:
    def __init__(self, leader, movers, caches, reports):
        self.leader, self.movers, self.caches, self._reports = leader, movers, caches, reports
        self.stats = receive_blocking(reports, TierReport).stats

    def wait_for(self, tier, name, least):
        while getattr(self.stats[tier], name) < least:
            self.stats = receive_blocking(self._reports, TierReport).stats

    def match(self, name, tokens, computed=0, **options):
        def asked():
            found = self.leader.match(name, tokens, computed, **options)
            return found is not None and [found]

        return wait_until(asked)[0]

    def step(self, name, tokens, blocks, start, end, *, known=0, reused=0):
        self.leader.schedule(name, tokens, blocks[known:], start, end)
        plan = self.leader.plan()
        for mover, cache in zip(self.movers, self.caches, strict=True):
            mover.settle(plan)
            mover.load(plan)
            for n in range(reused // BLOCK, start // BLOCK):
                assert cache.blocks[blocks[n]] == cache.kv(tokens, n)
            for n in range(start // BLOCK, len(blocks)):
                is_full = (n + 1) * BLOCK <= end
                cache.blocks[blocks[n]] = (
                    cache.kv(tokens, n) if is_full else bytes(cache.block_bytes)
                )
            mover.save(plan)
        return plan

    def run(self, tokens, first_block=0, **options):
        """Returns how many tokens were loaded."""
        loaded = self.match(name := object(), tokens, **options)
        blocks = list(range(first_block, first_block + len(tokens) // BLOCK + 1))
        self.step(name, tokens, blocks, loaded, len(tokens))
        self.leader.finish(name)
        return loaded


@contextmanager
def engine_with(host, disk_dir=None, disk=TierCapacity(2**20)):  # noqa: B008 (frozen)
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        offload = OffloadConfig(
            scratch_dir=scratch, host=host, disk=disk, disk_dir=disk_dir and str(disk_dir)
        )
        worker = socket.create_server(offload.path("reports"), family=socket.AF_UNIX)
        stack.enter_context(worker)
        caches = [Cache(size) for size in BYTES_BY_RANK]
        movers = [
            stack.enter_context(closing(TransferWorker(offload, 0, rank, cache)))
            for rank, cache in enumerate(caches)
        ]
        leader = stack.enter_context(
            open_offload_scheduler(offload, block_size=BLOCK, rank_count=len(caches))
        )
        reports = stack.enter_context(worker.accept()[0])
        reports.settimeout(60)
        yield Engine(leader, movers, caches, reports)


@pytest.fixture
def engine():
    """Its host tier holds the ten full blocks of TEN."""
    with engine_with(TierCapacity(blocks=20)) as engine:
        engine.run(TEN)
        engine.wait_for("host", "saved_blocks", 10)
        yield engine


@pytest.fixture
def cold(tmp_path):
    """The same on disk alone, and the host has room for just that."""
    with engine_with(TierCapacity(blocks=10), tmp_path) as engine:
        engine.run(TEN)
        engine.wait_for("disk", "saved_blocks", 10)
    with engine_with(TierCapacity(blocks=10), tmp_path) as engine:
        yield engine


@pytest.fixture
def may_read(monkeypatch):
    def held_up(*args):
        assert event.wait(60)
        read(*args)

    event, read = threading.Event(), block_file.read
    monkeypatch.setattr(block_file, "read", held_up)
    yield event
    event.set()


def test_the_ranks_bytes_are_summed():
    with engine_with(TierCapacity(bytes=1000)) as engine:
        assert engine.stats["host"].capacity_blocks == 15  # of 24 + 40 bytes
        assert [len(cache.slots) for cache in engine.caches] == [15, 15]
    with engine_with(TierCapacity(bytes=1000, blocks=3)) as engine:
        assert engine.stats["host"].capacity_blocks == 3
    with (
        pytest.raises(ConfigError, match="one block takes 64 B"),
        engine_with(TierCapacity(bytes=63)),
    ):
        pass


def test_a_prefix_comes_back_but_never_the_last_token(engine):
    assert engine.run(TEN, first_block=50) == 40
    assert engine.run(TEN[:40]) == 36
    assert engine.run([*TEN[:22], 99, 99, 99]) == 20
    assert engine.run(TEN, reusable_tokens=9) == 8
    assert engine.run(TEN, cache_salt="other") == engine.run(TEN, adapter="other") == 0


@pytest.mark.parametrize("computed", [1, 4, 6, 39, 40])
def test_the_engines_own_match_may_end_inside_a_block(engine, computed):
    assert engine.match("r", TEN, computed) == 40 - computed
    plan = engine.step("r", TEN, list(range(50, 61)), 40, 41, reused=computed)
    assert (plan.load.device_blocks if plan.load else []) == list(range(50 + computed // 4, 60))


def test_an_engine_may_take_less_than_it_was_offered(engine):
    assert engine.match("r", TEN) == 40
    assert engine.step("r", TEN, list(range(50, 61)), 8, 41).load.device_blocks == [50, 51]


def test_a_chunked_prefill_saves_what_is_computed_and_not_what_is_allocated(engine):
    tokens, blocks = list(range(100, 117)), [20, 21, 22, 23, 24]
    engine.match("r", tokens)
    saves = [
        engine.step("r", tokens, blocks, start, end, known=start and len(blocks)).save
        for start, end in ((0, 3), (3, 10), (10, 17))
    ]
    assert [save and save.device_blocks for save in saves] == [None, [20, 21], [22, 23]]


def test_a_preempted_request_gets_its_own_work_back(engine):
    tokens = list(range(100, 109))
    engine.match("r", tokens)
    engine.step("r", tokens, [20, 21, 22], 0, 9)
    engine.wait_for("host", "saved_blocks", 12)
    tokens.append(7)
    assert engine.match("r", tokens) == 8
    assert engine.step("r", tokens, [30, 31, 32], 8, 10).load.device_blocks == [30, 31]


def test_a_save_is_dropped_when_its_blocks_are_wanted_and_no_step_waits_for_it(engine):
    first, second = list(range(100, 109)), list(range(200, 209))
    engine.caches[0].may_save.clear()
    engine.run(first, first_block=20)
    engine.run(second, first_block=30)
    assert engine.match("r", second) == 0  # not before every rank has it
    engine.run([1, 2], first_block=30)
    engine.caches[0].may_save.set()
    engine.wait_for("host", "dropped_blocks", 2)
    engine.wait_for("host", "saved_blocks", 12)
    assert (engine.run(first), engine.run(second, first_block=40)) == (8, 0)


def test_saves_are_dropped_while_every_slot_is_in_transfer():
    with engine_with(TierCapacity(blocks=10)) as engine:
        engine.caches[1].may_save.clear()
        engine.run(TEN)
        engine.run(list(range(100, 113)), first_block=20)
        engine.caches[1].may_save.set()
        engine.wait_for("host", "dropped_blocks", 3)
        engine.wait_for("host", "saved_blocks", 10)
        assert engine.run(TEN, first_block=30) == 40


def test_an_abort_during_a_load_frees_its_slots(cold, may_read):
    assert cold.leader.match("r", TEN, 0) is None
    cold.leader.finish("r")
    may_read.set()
    assert cold.match("s", TEN) == 40
    cold.leader.finish("s")
    cold.run(list(range(100, 141)))
    cold.wait_for("host", "saved_blocks", 10)


def test_a_disk_that_hangs_costs_only_the_hit(cold, may_read, monkeypatch):
    monkeypatch.setattr(disk_tier, "_STALL_S", 0.01)
    assert cold.run(TEN) == cold.run(TEN, waits=True) == 0
    cold.wait_for("disk", "errors", 1)


def test_a_damaged_block_ends_the_match_and_is_written_again(cold, tmp_path):
    files = {block_file.header_of(path).parent: path for path in tmp_path.rglob("*.kv")}
    second = files[bytes.fromhex(files[block_file.NO_HASH].stem)]
    second.write_bytes(second.read_bytes()[:-1] + b"?")
    assert cold.run(TEN) == 4
    cold.wait_for("disk", "errors", 1)
    cold.wait_for("disk", "saved_blocks", 1)
    assert cold.run(TEN, first_block=20) == 40


@pytest.mark.parametrize("seed", range(5))
def test_whatever_is_loaded_is_right(tmp_path, seed):
    """Small tiers, few device blocks, and requests that overlap or are aborted. `step` checks."""
    random, loaded = Random(seed), 0
    with engine_with(TierCapacity(blocks=6), tmp_path, TierCapacity(blocks=12)) as engine:
        for n in range(150):
            tokens = [t for _ in range(random.randint(1, 4)) for t in [random.randrange(2)] * BLOCK]
            if n % 5:
                loaded += engine.run([*tokens, 9], random.randrange(6), waits=True)
            else:
                engine.leader.match(n, [*tokens, 9], 0)
                engine.leader.finish(n - 5)
            if n % 10 == 1:
                for mover in engine.movers:
                    mover.saves_so_far().result()
    assert loaded
