"""The HiCache storage backend that keeps SGLang's pages in dyn's disk tier.

SGLang imports this module by name, in its own processes. `kv_offload.add_hicache` sets that up.
SGLang manages the host tier and computes each page's key: the SHA-256 of the whole prefix, its
cache salt and its LoRA adapter. The router uses other hashes, so each file also carries the
router's hash as its label.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import takewhile
from typing import Any, NoReturn

import msgspec
import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolName
from sglang.srt.runtime_context import get_parallel

from dyn_cli.backends.common.event_media import read_sglang_tokens
from dyn_cli.backends.common.kv_offload import build_offload_error, record_config_error
from dyn_cli.core.blocks import BlockHash, hash_with_media, root_hash
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.ipc.parent import configure_logging
from dyn_cli.kvcache.disk.block_file import NO_HASH
from dyn_cli.kvcache.disk.tier import DiskTier
from dyn_cli.kvcache.events.publisher import NullPublisher, TierEventPublisher
from dyn_cli.kvcache.offload.tensors import describe_processor

# Each page is copied on its way to or from disk, into memory outside the host tier's budget.
_BATCH_PAGES = 8


class DynStorage(HiCacheStorage):  # type: ignore[misc]
    """One rank's view of the disk tier."""

    def __init__(self, config: Any, _: object) -> None:
        configure_logging()
        self._config = config
        self._offload = msgspec.convert(config.extra_config["offload"], OffloadConfig)
        # This storage publishes no events through SGLang, but SGLang passes each page's tokens
        # only to a storage that claims to.
        self.publishes_kv_events = config.pp_size == 1 and config.dcp_size == 1

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        """Open the disk tier, now that the layout of the host tier's pages is known."""
        config, parallel = self._config, get_parallel()
        self._pool = pool = mem_pool_host
        dp_rank = (parallel.dp_rank or 0) * parallel.attn_dp_size + parallel.attn_dp_rank
        is_first_rank = not (config.tp_rank or config.pp_rank or config.attn_cp_rank)
        publisher_class = TierEventPublisher if is_first_rank else NullPublisher
        self._publisher = publisher_class(self._offload, dp_rank)
        # If all ranks hold the same KV, as with MLA, one rank writes it for all of them.
        is_replicated = getattr(config, "is_rank_replicated", None)
        if is_replicated is None:  # before SGLang 1.0
            is_replicated = config.is_mla_model
        shard, shards = (0, 1) if is_replicated else (config.tp_rank, config.tp_size)
        page = pool.get_dummy_flat_data_page()
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        # This string is part of the disk cache key, so changing it invalidates existing caches.
        rank_layout = (
            f"{describe_processor(device)}; {pool.layout}; {page.numel()} x {page.dtype}; "
            f"tp {shard}/{shards}, layers from {pool.start_layer}, cp {config.attn_cp_rank}"
        )
        layout = {"block_size": pool.page_size, "ranks": [rank_layout]}
        files_per_block = shards * config.pp_size * config.attn_cp_size
        with record_config_error(self._offload):
            self._disk = DiskTier(
                self._offload, layout, page.nbytes, self._publisher, files_per_block
            )
        self._publisher.start()

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        """Reject a model that has other pools beside its KV pool, such as Mamba state."""
        with record_config_error(self._offload):
            if host_pool_name != PoolName.KV:
                raise build_offload_error(
                    f"the disk tier cannot hold SGLang's {host_pool_name} pool"
                )

    def exists(self, key: str) -> bool:
        return _to_disk_key(key) in self._disk and not self._disk.is_stalled

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        """Return how many of the leading pages are on disk, and mark them as recently used."""
        found = list(takewhile(self.exists, keys))
        if found:
            self._disk.touch(_to_disk_key(found[-1]))
        return len(found)

    def batch_get_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        """Read pages from disk into the host tier, and return which reads succeeded."""
        results = []
        for batch in _split_batches(len(keys)):
            pages = {n: self._pool.get_dummy_flat_data_page() for n in batch}
            reads = {
                n: self._disk.read(_to_disk_key(keys[n]), [_as_bytes(pages[n])]) for n in batch
            }
            for n, read in reads.items():
                if read.result():
                    index = self._get_host_index(host_indices, n)
                    self._pool.set_from_flat_data_page(index, pages[n])
                results.append(read.result())
        return results

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        """Write consecutive pages from the host tier to disk, and return which writes succeeded."""
        page_metadata = (extra_info.extra_info or {}).get("kv_event_metadata") or {}
        parent = _to_disk_key(extra_info.prefix_keys[-1]) if extra_info.prefix_keys else NO_HASH
        label, results = self._disk.get_router_hash(parent), []
        for batch in _split_batches(len(keys)):
            writes: list[Future[bool]] = []
            for n in batch:
                key = _to_disk_key(keys[n])
                label = _compute_label(page_metadata.get(keys[n]), label)
                page = _as_bytes(self._pool.get_data_page(self._get_host_index(host_indices, n)))
                # SGLang offers each page only once, so keep it even if its parent is missing.
                writes.append(self._disk.write(key, parent, label, [page], needs_parent=False))
                parent = key
            results += [write.result() for write in writes]
        return results

    def close(self) -> None:
        self._disk.close()
        self._publisher.close()

    def _get_host_index(self, host_indices: Any, page: int) -> int:
        return int(host_indices[page * self._pool.page_size])

    def _reject_old_interface(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("SGLang does not call this method when `interface_v1` is set.")

    get = set = batch_get = batch_set = _reject_old_interface


def _to_disk_key(sglang_key: str) -> bytes:
    return bytes.fromhex(sglang_key)[: len(NO_HASH)]


def _compute_label(page: Any, parent_label: bytes) -> bytes:
    """Return the router's hash of a page, or `NO_HASH` if its tokens or its prefix are unknown.

    `page` has the fields of SGLang's `BlockStored` event.
    """
    if page is None:
        return NO_HASH
    if page.parent_block_hash is None:
        parent_label = root_hash(page.cache_salt, page.lora_name)
    elif parent_label == NO_HASH:
        return NO_HASH
    token_ids, media = read_sglang_tokens(page.token_ids, getattr(page, "mm_routing_spans", None))
    return hash_with_media(token_ids, len(token_ids), BlockHash(parent_label), media)[0]


def _as_bytes(page: torch.Tensor) -> memoryview:
    return page.contiguous().view(torch.uint8).numpy().data


def _split_batches(pages: int) -> Iterator[Sequence[int]]:
    return (range(n, min(n + _BATCH_PAGES, pages)) for n in range(0, pages, _BATCH_PAGES))
