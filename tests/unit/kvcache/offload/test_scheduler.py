"""An `OffloadScheduler` with real transfer workers and tiers, driven by a fake engine."""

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
from dyn_cli.kvcache.events.publisher import REPORT_SOCKET_NAME
from dyn_cli.kvcache.offload.startup import open_offload_scheduler
from dyn_cli.kvcache.offload.transfer_worker import TransferWorker
from tests.support.server import wait_until

BLOCK_SIZE = 4
BLOCK_BYTES_BY_RANK = (24, 40)
PROMPT = list(range(10 * BLOCK_SIZE + 1))  # ten full blocks and one more token
LARGE_DISK = TierCapacity(bytes=2**20)


class FakeDeviceCache:
    """One rank's blocks as `bytes`. Clearing `may_save` holds up its saves."""

    def __init__(self, block_bytes):
        self.block_bytes, self.layout = block_bytes, f"{block_bytes} bytes"
        self.blocks = {}
        self.may_save = threading.Event()
        self.may_save.set()

    def attach(self, host):
        size = self.block_bytes
        self.slots = [host[start : start + size] for start in range(0, len(host), size)]

    def load(self, blocks, slots):
        self.blocks |= {b: bytes(self.slots[s]) for b, s in zip(blocks, slots, strict=True)}
        return lambda: None

    def load_in_background(self, blocks, slots):
        return lambda: self.load(blocks, slots)

    def save(self, blocks, slots):
        def copy():
            assert self.may_save.wait(60)
            for block, slot in zip(blocks, slots, strict=True):
                self.slots[slot][:] = self.blocks[block]

        return copy

    def compute_kv(self, tokens, position):
        """Return bytes that, like real KV, depend on the whole prefix up to the block's end."""
        return Random(repr(tokens[: (position + 1) * BLOCK_SIZE])).randbytes(self.block_bytes)


class FakeOffloadEngine:
    """Calls the scheduler and the transfer workers as an engine would, and checks every load."""

    def __init__(self, scheduler, transfer_workers, caches, reports):
        self.scheduler, self.transfer_workers, self.caches = scheduler, transfer_workers, caches
        self._reports = reports
        self.stats = receive_blocking(reports, TierReport).stats

    def wait_for_stat(self, tier, name, at_least):
        while getattr(self.stats[tier], name) < at_least:
            self.stats = receive_blocking(self._reports, TierReport).stats

    def match(self, request_id, tokens, computed=0, **options):
        """Call the scheduler's `match` until it returns a number."""

        def try_to_match():
            matched = self.scheduler.match(request_id, tokens, computed, **options)
            return None if matched is None else [matched]  # in a list, since 0 is false

        return wait_until(try_to_match)[0]

    def step(self, request_id, tokens, blocks, start, end, *, known_blocks=0, device_hits=0):
        """Compute `tokens[start:end]`, after checking what was loaded. Return the plan."""
        self.scheduler.schedule(request_id, tokens, blocks[known_blocks:], start, end)
        plan = self.scheduler.plan()
        for transfer_worker, cache in zip(self.transfer_workers, self.caches, strict=True):
            transfer_worker.settle(plan)
            transfer_worker.load(plan)
            for n in range(device_hits // BLOCK_SIZE, start // BLOCK_SIZE):
                assert cache.blocks[blocks[n]] == cache.compute_kv(tokens, n)
            for n in range(start // BLOCK_SIZE, len(blocks)):
                is_full = (n + 1) * BLOCK_SIZE <= end
                kv = cache.compute_kv(tokens, n) if is_full else bytes(cache.block_bytes)
                cache.blocks[blocks[n]] = kv
            transfer_worker.save(plan)
        return plan

    def run(self, tokens, first_block=0, **options):
        """Run a whole request in one step, and return how many of its tokens were loaded."""
        request_id = object()
        loaded = self.match(request_id, tokens, **options)
        blocks = list(range(first_block, first_block + len(tokens) // BLOCK_SIZE + 1))
        self.step(request_id, tokens, blocks, loaded, len(tokens))
        self.scheduler.finish(request_id)
        return loaded


@contextmanager
def open_engine(host, disk_dir=None, disk=LARGE_DISK, **fields):
    with ExitStack() as stack:
        config = OffloadConfig(
            scratch_dir=stack.enter_context(tempfile.TemporaryDirectory()),
            host=host,
            disk=disk,
            disk_dir=disk_dir and str(disk_dir),
            **fields,
        )
        listener = socket.create_server(config.path(REPORT_SOCKET_NAME), family=socket.AF_UNIX)
        stack.enter_context(listener)
        caches = [FakeDeviceCache(size) for size in BLOCK_BYTES_BY_RANK]
        transfer_workers = [
            stack.enter_context(closing(TransferWorker(config, 0, rank, cache)))
            for rank, cache in enumerate(caches)
        ]
        scheduler = stack.enter_context(
            open_offload_scheduler(config, block_size=BLOCK_SIZE, rank_count=len(caches))
        )
        reports = stack.enter_context(listener.accept()[0])
        reports.settimeout(60)
        yield FakeOffloadEngine(scheduler, transfer_workers, caches, reports)


@pytest.fixture
def engine():
    """An engine whose host tier holds the ten full blocks of PROMPT, and has room for ten more."""
    with open_engine(TierCapacity(blocks=20)) as engine:
        engine.run(PROMPT)
        engine.wait_for_stat("host", "saved_blocks", 10)
        yield engine


@pytest.fixture
def disk_dir(tmp_path):
    """A directory that holds the ten full blocks of PROMPT."""
    with open_engine(TierCapacity(blocks=10), tmp_path) as engine:
        engine.run(PROMPT)
        engine.wait_for_stat("disk", "saved_blocks", 10)
    return tmp_path


@pytest.fixture
def restarted(disk_dir):
    """An engine that has PROMPT only on disk, and just enough host memory to read it."""
    with open_engine(TierCapacity(blocks=10), disk_dir) as engine:
        yield engine


@pytest.fixture
def may_read(monkeypatch):
    """An event that holds up all disk reads until it is set."""
    event, read_payload = threading.Event(), block_file.read_payload

    def wait_and_read(*args):
        assert event.wait(60)
        read_payload(*args)

    monkeypatch.setattr(block_file, "read_payload", wait_and_read)
    yield event
    event.set()


class TestSizes:
    def test_a_block_takes_the_bytes_of_all_ranks_together(self):
        with open_engine(TierCapacity(bytes=1000)) as engine:
            assert engine.stats["host"].capacity_blocks == 15  # of 24 + 40 bytes each
            assert [len(cache.slots) for cache in engine.caches] == [15, 15]

    def test_a_number_of_blocks_overrides_a_size_in_bytes(self):
        with open_engine(TierCapacity(bytes=1000, blocks=3)) as engine:
            assert engine.stats["host"].capacity_blocks == 3

    @pytest.mark.parametrize(
        ("host", "disk", "message"),
        [
            (TierCapacity(bytes=63), LARGE_DISK, "--dyn-kv-host-size .* one block takes 64 B"),
            (TierCapacity(blocks=2**35), LARGE_DISK, "--dyn-kv-host-blocks needs 2 TiB"),
            (TierCapacity(blocks=1), TierCapacity(bytes=4096), "--dyn-kv-disk-size is too small"),
        ],
    )
    def test_a_size_that_cannot_work_is_rejected(self, tmp_path, host, disk, message):
        with pytest.raises(ConfigError, match=message), open_engine(host, tmp_path, disk):
            pass

    def test_a_rank_that_cannot_pin_its_memory_fails_the_start(self, monkeypatch):
        def fail(self, host):
            raise RuntimeError("out of memory")

        monkeypatch.setattr(FakeDeviceCache, "attach", fail)
        message = r"out of memory\. Lower --dyn-kv-host-size"
        with pytest.raises(ConfigError, match=message), open_engine(TierCapacity(blocks=1)):
            pass


class TestLoads:
    @pytest.mark.parametrize(
        ("tokens", "options", "loaded"),
        [
            pytest.param(PROMPT, {}, 40, id="every full block"),
            pytest.param(PROMPT[:40], {}, 36, id="never the last token"),
            pytest.param([*PROMPT[:22], 99, 99, 99], {}, 20, id="a shared prefix"),
            pytest.param(PROMPT, {"reusable_tokens": 9}, 8, id="a limit from the engine"),
            pytest.param(PROMPT, {"cache_salt": "other"}, 0, id="another salt"),
            pytest.param(PROMPT, {"adapter": "other"}, 0, id="another adapter"),
        ],
    )
    def test_the_reusable_prefix_is_loaded(self, engine, tokens, options, loaded):
        assert engine.run(tokens, first_block=50, **options) == loaded

    @pytest.mark.parametrize("computed", [1, 4, 6, 39, 40])
    def test_the_engines_own_hit_may_end_inside_a_block(self, engine, computed):
        assert engine.match("r", PROMPT, computed) == 40 - computed
        plan = engine.step("r", PROMPT, list(range(50, 61)), 40, 41, device_hits=computed)
        loaded_blocks = plan.load.device_blocks if plan.load else []
        assert loaded_blocks == list(range(50 + computed // BLOCK_SIZE, 60))

    def test_an_engine_may_accept_less_than_was_matched(self, engine):
        assert engine.match("r", PROMPT) == 40
        assert engine.step("r", PROMPT, list(range(50, 61)), 8, 41).load.device_blocks == [50, 51]

    def test_a_background_load_skips_the_blocks_outside_a_sliding_window(self, engine):
        assert engine.match("r", PROMPT) == 40
        load = engine.scheduler.begin_load("r", [-1] * 8 + [58, 59, 60], 40)
        assert load.device_blocks == [58, 59]
        for transfer_worker, cache in zip(engine.transfer_workers, engine.caches, strict=True):
            assert transfer_worker.load_in_background(load).result()
            assert cache.blocks[59] == cache.compute_kv(PROMPT, 9)
        engine.wait_for_stat("host", "loaded_blocks", 2)

    def test_a_load_that_fails_on_one_rank_is_counted_as_an_error(self, engine):
        engine.match("r", PROMPT)
        load = engine.scheduler.begin_load("r", list(range(50, 61)), 40)
        engine.caches[1].slots.clear()
        copies = [worker.load_in_background(load) for worker in engine.transfer_workers]
        assert [copy.result() for copy in copies] == [True, False]
        engine.wait_for_stat("host", "errors", 1)

    def test_a_preempted_request_loads_what_it_had_computed(self, engine):
        tokens = list(range(100, 109))
        engine.match("r", tokens)
        engine.step("r", tokens, [20, 21, 22], 0, 9)
        engine.wait_for_stat("host", "saved_blocks", 12)
        tokens.append(7)
        assert engine.match("r", tokens) == 8
        assert engine.step("r", tokens, [30, 31, 32], 8, 10).load.device_blocks == [30, 31]


class TestSaves:
    def test_a_chunked_prefill_saves_computed_blocks_and_not_allocated_ones(self, engine):
        tokens, blocks = list(range(100, 117)), [20, 21, 22, 23, 24]
        engine.match("r", tokens)
        assert engine.step("r", tokens, blocks, 0, 3).save is None
        assert engine.step("r", tokens, blocks, 3, 10, known_blocks=5).save.device_blocks == [
            20,
            21,
        ]
        assert engine.step("r", tokens, blocks, 10, 17, known_blocks=5).save.device_blocks == [
            22,
            23,
        ]

    def test_a_block_that_has_left_the_sliding_window_is_not_saved(self, engine):
        tokens = list(range(100, 109))
        engine.match("r", tokens)
        engine.scheduler.schedule("r", tokens, [20, 21, 22], 8, 9, freed_tokens=4)
        assert engine.scheduler.plan().save is None

    def test_a_queued_save_is_cancelled_when_the_engine_reuses_its_blocks(self, engine):
        first, second = list(range(100, 109)), list(range(200, 209))
        engine.caches[0].may_save.clear()
        engine.run(first, first_block=20)
        engine.run(second, first_block=30)
        assert engine.match("r", second) == 0  # rank 1 has saved it, but rank 0 has not
        engine.run([1, 2], first_block=30)  # this step does not wait for the stuck save
        engine.caches[0].may_save.set()
        engine.wait_for_stat("host", "dropped_blocks", 2)
        engine.wait_for_stat("host", "saved_blocks", 12)
        assert (engine.run(first), engine.run(second, first_block=40)) == (8, 0)

    def test_saves_are_dropped_while_every_slot_is_in_transfer(self):
        with open_engine(TierCapacity(blocks=10)) as engine:
            engine.caches[1].may_save.clear()
            engine.run(PROMPT)
            engine.run(list(range(100, 113)), first_block=20)
            engine.caches[1].may_save.set()
            engine.wait_for_stat("host", "dropped_blocks", 3)
            engine.wait_for_stat("host", "saved_blocks", 10)
            assert engine.run(PROMPT, first_block=30) == 40


class TestDisk:
    def test_a_request_that_is_aborted_during_a_read_frees_its_slots(self, restarted, may_read):
        assert restarted.scheduler.match("r", PROMPT, 0) is None
        restarted.scheduler.finish("r")
        may_read.set()
        assert restarted.match("s", PROMPT) == 40
        restarted.scheduler.finish("s")
        restarted.run(list(range(100, 141)))
        restarted.wait_for_stat("host", "saved_blocks", 10)

    def test_a_stalled_disk_costs_only_the_cache_hit(self, restarted, may_read, monkeypatch):
        monkeypatch.setattr(disk_tier, "_STALL_TIMEOUT_S", 0.01)
        assert restarted.run(PROMPT) == restarted.run(PROMPT, waits=True) == 0
        restarted.wait_for_stat("disk", "errors", 1)

    def test_a_damaged_block_ends_the_match_and_is_written_again(self, restarted, disk_dir):
        by_parent = {block_file.read_header(path).parent: path for path in disk_dir.rglob("*.kv")}
        second = by_parent[bytes.fromhex(by_parent[block_file.NO_HASH].stem)]
        *intact, last_byte = second.read_bytes()
        second.write_bytes(bytes([*intact, last_byte ^ 1]))
        assert restarted.run(PROMPT) == 4
        restarted.wait_for_stat("disk", "errors", 1)
        restarted.wait_for_stat("disk", "saved_blocks", 1)
        assert restarted.run(PROMPT, first_block=20) == 40

    def test_an_engine_with_another_identity_loads_nothing(self, disk_dir):
        with open_engine(TierCapacity(blocks=10), disk_dir, identity={"dtype": "fp8"}) as engine:
            assert engine.run(PROMPT) == 0

    def test_another_block_size_starts_another_space(self, disk_dir, monkeypatch):
        monkeypatch.setitem(globals(), "BLOCK_SIZE", 8)
        with open_engine(TierCapacity(blocks=10), disk_dir) as engine:
            assert engine.run(PROMPT) == 0
            engine.wait_for_stat("disk", "saved_blocks", 5)
        assert len(list(disk_dir.rglob("about.json"))) == 2

    def test_a_directory_above_the_limit_is_warned_of(self, disk_dir, caplog):
        with open_engine(TierCapacity(blocks=10), disk_dir, TierCapacity(blocks=5)):
            assert "its first write will evict the excess" in caplog.text


@pytest.mark.parametrize("seed", range(5))
def test_random_requests_through_tiny_tiers_load_only_the_right_bytes(tmp_path, seed):
    """Requests reuse few device blocks, and some are aborted. `step` checks every loaded block."""
    random, loaded = Random(seed), 0
    with open_engine(TierCapacity(blocks=6), tmp_path, TierCapacity(blocks=12)) as engine:
        for n in range(150):
            block_tokens = [random.randrange(2) for _ in range(random.randint(1, 4))]
            tokens = [token for token in block_tokens for _ in range(BLOCK_SIZE)] + [9]
            if n % 5:
                loaded += engine.run(tokens, first_block=random.randrange(6), waits=True)
            else:  # keep a match pinned during the next requests, and abort the previous one
                engine.scheduler.match(n, tokens, 0)
                engine.scheduler.finish(n - 5)
            if n % 10 == 1:
                for transfer_worker in engine.transfer_workers:
                    transfer_worker.watch_pending_saves().result()
    assert loaded
