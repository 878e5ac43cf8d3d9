"""dyn's tiers as a TensorRT-LLM KV connector: a scheduler on rank 0, and a worker on every rank."""

import os
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

import msgspec
import tensorrt_llm
import torch

from dyn_cli.backends.common.kv_offload import record_config_error
from dyn_cli.backends.trtllm.connector_api import kv_cache_connector as base
from dyn_cli.backends.trtllm.kv_offload import VARIABLE
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.kvcache.offload.protocol import TransferPlan
from dyn_cli.kvcache.offload.startup import open_offload_scheduler
from dyn_cli.kvcache.offload.tensors import TensorCache
from dyn_cli.kvcache.offload.transfer_worker import TransferWorker


class DynScheduler(base.KvCacheConnectorScheduler):  # type: ignore[misc]
    def __init__(self, llm_args: Any) -> None:
        super().__init__(llm_args)
        self._args = llm_args
        self._stack = ExitStack()  # the engine never closes a connector, so this lasts as it does
        self._matched: dict[int, int] = {}
        self._token_ids: dict[int, list[int]] = {}

    def wait_for_initialization(self) -> None:
        args, offload = self._args, _offload()
        with record_config_error(offload):
            self._leader = self._stack.enter_context(
                open_offload_scheduler(
                    offload,
                    block_size=args.kv_cache_config.tokens_per_block,
                    rank_count=args.tensor_parallel_size * args.pipeline_parallel_size,
                )
            )

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        """There is no way to say "later", so the engine waits for what is on disk."""
        tokens = self._leader.match(
            request.request_id,
            request.get_tokens(0),
            num_computed_tokens,
            cache_salt=_salt(request),
            waits=True,
        )
        self._matched[request.request_id] = tokens or 0  # the engine does not say it again
        return tokens or 0, False

    def update_state_after_alloc(self, request: Any, block_ids: list[int]) -> None:
        """The step's own description has the blocks."""

    def build_connector_meta(self, scheduler_output: Any) -> TransferPlan:
        for new in scheduler_output.new_requests:
            self._token_ids[new.request_id] = []
        for data in (*scheduler_output.new_requests, *scheduler_output.cached_requests):
            token_ids = self._token_ids[data.request_id]
            token_ids += data.new_tokens
            start = data.computed_position + self._matched.pop(data.request_id, 0)
            # Whether the scheduled tokens include the matched ones is not documented. This is never
            # too far, and the request's next step saves what it misses.
            end = max(start, data.computed_position + data.num_scheduled_tokens)
            self._leader.schedule(data.request_id, token_ids, data.new_block_ids, start, end)
        return self._leader.plan()

    def request_finished(self, request: Any, cache_block_ids: list[int]) -> bool:
        """The engine may copy into a free block before the next plan, so it must keep these."""
        self._matched.pop(request.request_id, None)
        self._token_ids.pop(request.request_id, None)
        return self._leader.finish(request.request_id)


class DynWorker(base.KvCacheConnectorWorker):  # type: ignore[misc]
    def __init__(self, llm_args: Any) -> None:
        super().__init__(llm_args)
        self._saving: dict[int, Future[None]] = {}

    def register_kv_caches(self, kv_cache_tensor: torch.Tensor) -> None:
        self._mover = TransferWorker(
            _offload(), 0, tensorrt_llm.mpi_rank(), TensorCache([kv_cache_tensor])
        )

    def start_load_kv(self, stream: Any) -> None:
        self._mover.settle(plan := self.get_connector_meta())
        with torch.cuda.stream(stream):
            self._mover.load(plan)

    def wait_for_save(self, stream: Any) -> None:
        with torch.cuda.stream(stream):
            self._mover.save(self.get_connector_meta())

    def wait_for_layer_load(self, layer_idx: int, stream: Any) -> None:
        """Blocks move whole, and not layer by layer."""

    def save_kv_layer(self, layer_idx: int, stream: Any) -> None:
        """The same."""

    def get_finished(
        self, finished_gen_req_ids: list[int], started_loading_req_ids: list[int]
    ) -> tuple[list[int], list[int]]:
        if finished_gen_req_ids:
            self._saving |= dict.fromkeys(finished_gen_req_ids, self._mover.saves_so_far())
        saved = [request_id for request_id, saves in self._saving.items() if saves.done()]
        for request_id in saved:
            del self._saving[request_id]
        return saved, []


def _offload() -> OffloadConfig:
    return msgspec.json.decode(os.environ[VARIABLE], type=OffloadConfig)


def _salt(request: Any) -> str | None:
    """Older releases have only a number for it. With neither, failing beats sharing blocks."""
    salt = request.cache_salt if hasattr(request, "cache_salt") else request.cache_salt_id
    return None if salt is None else str(salt)
