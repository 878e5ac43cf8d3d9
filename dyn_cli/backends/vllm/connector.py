"""The vLLM KV connector that offloads blocks to dyn's host and disk tiers.

vLLM imports this module by name, in its own processes. `kv_offload.add_connector` sets that up.
"""

import os
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import msgspec
from vllm._custom_ops import swap_blocks_batch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
)
from vllm.v1.core.kv_cache_utils import resolve_dcp_kv_block_size
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import group_kernel_blocks

from dyn_cli.backends.common.event_media import read_vllm_digest
from dyn_cli.backends.common.kv_offload import (
    build_offload_error,
    check_block_size,
    record_config_error,
)
from dyn_cli.backends.vllm.kv_offload import unsupported_layers_error
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.core.media import MediaSpan
from dyn_cli.ipc.parent import configure_logging
from dyn_cli.kvcache.offload.protocol import BlockTransfer, TransferPlan
from dyn_cli.kvcache.offload.startup import open_offload_scheduler
from dyn_cli.kvcache.offload.tensors import TensorCache
from dyn_cli.kvcache.offload.transfer_worker import TransferWorker

_SUPPORTED_MANAGERS = (FullAttentionManager, SlidingWindowManager)


@dataclass
class DynConnectorMetadata(KVConnectorMetadata):  # type: ignore[misc]
    """The transfers of one engine step, which the scheduler sends to every rank."""

    plan: TransferPlan
    loads: dict[str, BlockTransfer]
    """The background loads that start with this step, by request id."""


class DynConnector(KVConnectorBase_V1):  # type: ignore[misc]
    """Connects vLLM to dyn's KV offloading.

    vLLM creates one instance beside its scheduler, where an `OffloadScheduler` plans transfers,
    and one in each rank, where a `TransferWorker` copies the blocks.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        configure_logging()
        extra_config = vllm_config.kv_transfer_config.kv_connector_extra_config
        self._offload = msgspec.convert(extra_config, OffloadConfig)
        self._parallel = parallel = vllm_config.parallel_config
        self._exit_stack = ExitStack()
        self._requests: dict[str, Any] = {}
        self._match_starts: dict[str, int] = {}  # the token at which each request's match starts
        self._new_loads: dict[str, BlockTransfer] = {}
        self._running_loads: dict[str, tuple[BlockTransfer, Future[bool]]] = {}
        self._failed_blocks: set[int] = set()
        with record_config_error(self._offload):
            self._group = _get_only_group(kv_cache_config)
            block_size = resolve_dcp_kv_block_size(
                self._group, parallel.decode_context_parallel_size
            )
            self._window = getattr(self._group.manager_config.params, "sliding_window", None)
            check_block_size(block_size, "--block-size")
            if role == KVConnectorRole.SCHEDULER:
                self._scheduler = self._exit_stack.enter_context(
                    open_offload_scheduler(
                        self._offload,
                        block_size=block_size,
                        rank_count=parallel.world_size,
                        dp_rank=parallel.data_parallel_index,
                    )
                )

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return True  # vLLM maps the KV tensors to the same addresses when it wakes.

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def shutdown(self) -> None:
        self._exit_stack.close()

    # Scheduler-side methods

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        self._requests[request.request_id] = request
        tokens = self._scheduler.match(
            request.request_id,
            request.all_token_ids,
            num_computed_tokens,
            cache_salt=request.cache_salt,
            adapter=request.lora_request.lora_name if request.lora_request else None,
            media=[
                MediaSpan(
                    read_vllm_digest(item.identifier),
                    item.mm_position.offset,
                    item.mm_position.length,
                )
                for item in request.mm_features or ()
            ],
            reusable_tokens=0 if request.skip_reading_external_kv else None,
        )
        self._match_starts[request.request_id] = num_computed_tokens
        # Loads are asynchronous: this request waits for its blocks while the others run.
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        block_ids = [-1 if block.is_null else block.block_id for block in blocks.blocks[0]]
        if not num_external_tokens:
            self._scheduler.decline_match(request.request_id, block_ids)
            return
        end = self._match_starts[request.request_id] + num_external_tokens
        load = self._scheduler.begin_load(request.request_id, block_ids, end)
        assert load  # even a sliding window covers the last matched block
        self._new_loads[request.request_id] = load

    def build_connector_meta(self, scheduler_output: Any) -> DynConnectorMetadata:
        started, running = (
            scheduler_output.scheduled_new_reqs,
            scheduler_output.scheduled_cached_reqs,
        )
        for request_id, new_blocks, start in (
            *((new.req_id, new.block_ids, new.num_computed_tokens) for new in started),
            *zip(running.req_ids, running.new_block_ids, running.num_computed_tokens, strict=True),
        ):
            self._scheduler.schedule(
                request_id,
                self._requests[request_id].all_token_ids,
                new_blocks[0] if new_blocks else (),
                start,
                start + scheduler_output.num_scheduled_tokens[request_id],
                freed_tokens=max(0, start + 1 - self._window) if self._window else 0,
            )
        loads, self._new_loads = self._new_loads, {}
        return DynConnectorMetadata(self._scheduler.plan(), loads)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        """Let vLLM free the blocks at once. `handle_preemptions` protects their pending saves."""
        self._requests.pop(request.request_id, None)
        self._match_starts.pop(request.request_id, None)
        self._scheduler.finish(request.request_id)
        return False, None

    # Worker-side methods

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        specs, num_blocks = self._group.kv_cache_specs, self._kv_cache_config.num_blocks
        # A layer that shares another layer's KV cache has the same tensor. Copy it only once.
        names = list({kv_caches[n].data_ptr(): n for n in specs if n in kv_caches}.values())
        planes = [group_kernel_blocks(kv_caches[name], num_blocks) for name in names]
        with record_config_error(self._offload):
            for name, plane in zip(names, planes, strict=True):
                if plane[0].nbytes != specs[name].page_size_bytes:
                    raise build_offload_error("its pages hold data outside the layers' KV tensors")
            batch_copy = swap_blocks_batch if planes[0].is_cuda else None
            cache = TensorCache(planes, _describe_kv_layout(self._vllm_config, names), batch_copy)
        rank = self._parallel.rank % self._parallel.world_size
        transfers = TransferWorker(self._offload, self._parallel.data_parallel_index, rank, cache)
        self._transfers = self._exit_stack.enter_context(closing(transfers))

    def unregister_kv_caches(self) -> None:
        """Finish the saves before vLLM sleeps, because it unmaps the blocks that they read."""
        self._transfers.watch_pending_saves().result()

    def handle_preemptions(self, kv_connector_metadata: DynConnectorMetadata) -> None:
        """Finish or cancel the saves of blocks that this step reuses, and start its loads.

        vLLM calls this hook first in each step, so loads that start here overlap the whole step.
        """
        self._transfers.settle(kv_connector_metadata.plan)
        for request_id, load in kv_connector_metadata.loads.items():
            self._running_loads[request_id] = load, self._transfers.load_in_background(load)

    def start_load_kv(self, forward_context: Any, **_: Any) -> None:
        """Do nothing: `handle_preemptions` has already started this step's loads."""

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        loaded = {
            request_id for request_id, (_, copy) in self._running_loads.items() if copy.done()
        }
        for request_id in loaded:
            load, copy = self._running_loads.pop(request_id)
            if not copy.result():
                self._failed_blocks.update(load.device_blocks)
        return None, loaded

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed

    def wait_for_save(self) -> None:
        self._transfers.save(self._get_connector_metadata().plan)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Do nothing: blocks are loaded whole, not layer by layer."""

    def save_kv_layer(self, *_: Any, **__: Any) -> None:
        """Do nothing: blocks are saved whole, not layer by layer."""


def _get_only_group(config: Any) -> Any:
    """Return the model's single KV cache group, or raise if its cache cannot be offloaded."""
    groups = config.kv_cache_groups
    if len(groups) != 1 or groups[0].manager_cls not in _SUPPORTED_MANAGERS:
        raise unsupported_layers_error()
    if config.needs_kv_cache_zeroing:
        # vLLM would zero a reused block before the connector could wait for that block's save.
        raise build_offload_error("its layers differ in precision")
    return groups[0]


def _describe_kv_layout(config: Any, layer_names: list[str]) -> str:
    """Return the attention backends and layout environment variables, for the disk cache key.

    KV tensors of the same shape can still be packed in different ways.
    """
    layers = config.compilation_config.static_forward_context
    backends = {layers[name].get_attn_backend().get_name() for name in layer_names}
    env_vars = {
        f"{k}={v}" for k, v in os.environ.items() if k.startswith("VLLM_") and "LAYOUT" in k
    }
    return " ".join(sorted(backends | env_vars))
