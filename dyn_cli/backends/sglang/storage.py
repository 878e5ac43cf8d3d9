"""dyn's disk tier as the storage behind SGLang's HiCache, which makes one for each rank.

SGLang keeps the host tier and makes the keys: SHA-256 of the whole prefix, its salt and adapter.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import takewhile
from typing import Any, NoReturn

import msgspec
import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolName
from sglang.srt.runtime_context import get_parallel

from dyn_cli.backends.common.kv_offload import offload_error, record_config_error
from dyn_cli.core.blocks import BlockHash, hash_blocks, root_hash
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.kvcache.disk.block_file import NO_HASH
from dyn_cli.kvcache.disk.tier import DiskTier
from dyn_cli.kvcache.events.publisher import NullPublisher, TierEventPublisher
from dyn_cli.kvcache.offload.tensors import describe_processor

_PAGES_AT_ONCE = 8  # each is copied on its way, and the copies are outside the host tier's size


class DynStorage(HiCacheStorage):  # type: ignore[misc]
    def __init__(self, config: Any, _: object) -> None:
        self._config = config
        self._offload = msgspec.convert(config.extra_config["offload"], OffloadConfig)
        # It publishes none through SGLang, but only a storage that says so is told the tokens.
        self.publishes_kv_events = config.pp_size == 1 and config.dcp_size == 1

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        config, parallel = self._config, get_parallel()
        self._pool = pool = mem_pool_host
        dp_rank = (parallel.dp_rank or 0) * parallel.attn_dp_size + parallel.attn_dp_rank
        speaks = not (config.tp_rank or config.pp_rank or config.attn_cp_rank)
        self._reporter = (TierEventPublisher if speaks else NullPublisher)(self._offload, dp_rank)
        # Where all ranks have the same KV, one writes it for the others.
        is_replicated = getattr(config, "is_rank_replicated", None)
        if is_replicated is None:  # its name before 1.0
            is_replicated = config.is_mla_model
        shard, shards = (0, 1) if is_replicated else (config.tp_rank, config.tp_size)
        page = pool.get_dummy_flat_data_page()
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        rank = (
            f"{describe_processor(device)}; {pool.layout}; {page.numel()} x {page.dtype}; "
            f"tp {shard}/{shards}, layers from {pool.start_layer}, cp {config.attn_cp_rank}"
        )
        layout = {"block_size": pool.page_size, "ranks": [rank]}
        files_per_block = shards * config.pp_size * config.attn_cp_size
        with record_config_error(self._offload):
            self._disk = DiskTier(
                self._offload, layout, page.nbytes, self._reporter, files_per_block
            )
        self._reporter.start()

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        with record_config_error(self._offload):
            if host_pool_name != PoolName.KV:
                raise offload_error(f"the disk tier cannot hold its {host_pool_name} pool")

    def exists(self, key: str) -> bool:
        return _key(key) in self._disk and not self._disk.is_stalled

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        if found := list(takewhile(self.exists, keys)):
            self._disk.touch(_key(found[-1]))
        return len(found)

    def batch_get_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        results = []
        for batch in _batches(len(keys)):
            pages = {n: self._pool.get_dummy_flat_data_page() for n in batch}
            reads = {n: self._disk.read(_key(keys[n]), [_bytes(pages[n])]) for n in batch}
            for n, read in reads.items():
                if read.result():
                    self._pool.set_from_flat_data_page(self._index(host_indices, n), pages[n])
                results.append(read.result())
        return results

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        described = (extra_info.extra_info or {}).get("kv_event_metadata") or {}
        parent = _key(extra_info.prefix_keys[-1]) if extra_info.prefix_keys else NO_HASH
        label, results = self._disk.label(parent), []
        for batch in _batches(len(keys)):
            writes: list[Future[bool]] = []
            for n in batch:
                key, label = _key(keys[n]), _label(described.get(keys[n]), label)
                page = _bytes(self._pool.get_data_page(self._index(host_indices, n)))
                # SGLang offers a page once, so one whose parent is missing is still worth having.
                writes.append(self._disk.write(key, parent, label, [page], needs_parent=False))
                parent = key
            results += [write.result() for write in writes]
        return results

    def close(self) -> None:
        self._disk.close()
        self._reporter.close()

    def _index(self, host_indices: Any, page: int) -> int:
        return int(host_indices[page * self._pool.page_size])

    def _older_interface(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("With `interface_v1`, SGLang does not call this.")

    get = set = batch_get = batch_set = _older_interface


def _key(theirs: str) -> bytes:
    return bytes.fromhex(theirs)[: len(NO_HASH)]


def _label(page: Any, parents_label: bytes) -> bytes:
    """The router's hash of a page, which SGLang describes as it would in an event."""
    if page is None:
        return NO_HASH
    if page.parent_block_hash is None:
        parents_label = root_hash(page.cache_salt, page.lora_name)
    elif parents_label == NO_HASH:
        return NO_HASH
    token_ids = [key if isinstance(key, int) else key[0] for key in page.token_ids]
    return hash_blocks(token_ids, len(token_ids), BlockHash(parents_label))[0]


def _bytes(page: torch.Tensor) -> memoryview:
    return page.contiguous().view(torch.uint8).numpy().data


def _batches(pages: int) -> Iterator[Sequence[int]]:
    return (range(n, min(n + _PAGES_AT_ONCE, pages)) for n in range(0, pages, _PAGES_AT_ONCE))
