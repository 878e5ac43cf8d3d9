"""The TensorRT-LLM KV connector that offloads blocks to dyn's host and disk tiers.

The engine imports this module by name, in its own processes. `kv_offload` sets that up.
"""

import os
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

import msgspec
import tensorrt_llm
import torch

from dyn_cli.backends.common.kv_offload import record_config_error
from dyn_cli.backends.trtllm.kv_offload import CONFIG_ENV_VAR, import_connector_api
from dyn_cli.core.kv_offload import OffloadConfig
from dyn_cli.ipc.parent import configure_logging
from dyn_cli.kvcache.offload.protocol import TransferPlan
from dyn_cli.kvcache.offload.startup import open_offload_scheduler
from dyn_cli.kvcache.offload.tensors import TensorCache
from dyn_cli.kvcache.offload.transfer_worker import TransferWorker

_api = import_connector_api()


class DynConnectorScheduler(_api.KvCacheConnectorScheduler):  # type: ignore[misc, name-defined]
    """The half of the connector that plans transfers. It runs on rank 0."""

    def __init__(self, llm_args: Any) -> None:
        super().__init__(llm_args)
        configure_logging()
        self._args = llm_args
        # The engine never closes a connector, so this stack stays open until the process exits.
        self._exit_stack = ExitStack()
        self._matched_tokens: dict[int, int] = {}
        self._token_ids: dict[int, list[int]] = {}

    def wait_for_initialization(self) -> None:
        args, offload = self._args, _read_offload_config()
        with record_config_error(offload):
            self._scheduler = self._exit_stack.enter_context(
                open_offload_scheduler(
                    offload,
                    block_size=args.kv_cache_config.tokens_per_block,
                    rank_count=args.tensor_parallel_size * args.pipeline_parallel_size,
                )
            )

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        """Return the matched tokens, blocking on disk reads: the API has no "ask again later"."""
        tokens = self._scheduler.match(
            request.request_id,
            request.get_tokens(0),
            num_computed_tokens,
            cache_salt=_get_cache_salt(request),
            waits=True,
        )
        self._matched_tokens[request.request_id] = tokens or 0  # the engine does not pass it back
        return tokens or 0, False

    def update_state_after_alloc(self, request: Any, block_ids: list[int]) -> None:
        """Do nothing: `build_connector_meta` gets the same block ids."""

    def build_connector_meta(self, scheduler_output: Any) -> TransferPlan:
        for new in scheduler_output.new_requests:
            self._token_ids[new.request_id] = []
        for data in (*scheduler_output.new_requests, *scheduler_output.cached_requests):
            token_ids = self._token_ids[data.request_id]
            token_ids += data.new_tokens
            start = data.computed_position + self._matched_tokens.pop(data.request_id, 0)
            # Whether the scheduled tokens include the matched ones is not documented. This `end` is
            # never too far in either case, and the request's next step saves what it misses.
            end = max(start, data.computed_position + data.num_scheduled_tokens)
            self._scheduler.schedule(data.request_id, token_ids, data.new_block_ids, start, end)
        return self._scheduler.plan()

    def request_finished(self, request: Any, cache_block_ids: list[int]) -> bool:
        """Return whether the engine must keep the blocks, because their saves may be pending.

        The engine may copy into a free block before the next step's plan could protect it.
        """
        self._matched_tokens.pop(request.request_id, None)
        self._token_ids.pop(request.request_id, None)
        return self._scheduler.finish(request.request_id)


class DynConnectorWorker(_api.KvCacheConnectorWorker):  # type: ignore[misc, name-defined]
    """The half of the connector that copies blocks. It runs on every rank."""

    def __init__(self, llm_args: Any) -> None:
        super().__init__(llm_args)
        configure_logging()
        self._saving: dict[int, Future[None]] = {}

    def register_kv_caches(self, kv_cache_tensor: torch.Tensor) -> None:
        self._transfers = TransferWorker(
            _read_offload_config(), 0, tensorrt_llm.mpi_rank(), TensorCache([kv_cache_tensor])
        )

    def start_load_kv(self, stream: Any) -> None:
        plan = self.get_connector_meta()
        self._transfers.settle(plan)
        with torch.cuda.stream(stream):
            self._transfers.load(plan)

    def wait_for_save(self, stream: Any) -> None:
        with torch.cuda.stream(stream):
            self._transfers.save(self.get_connector_meta())

    def wait_for_layer_load(self, layer_idx: int, stream: Any) -> None:
        """Do nothing: blocks are loaded whole, not layer by layer."""

    def save_kv_layer(self, layer_idx: int, stream: Any) -> None:
        """Do nothing: blocks are saved whole, not layer by layer."""

    def get_finished(
        self, finished_gen_req_ids: list[int], started_loading_req_ids: list[int]
    ) -> tuple[list[int], list[int]]:
        if finished_gen_req_ids:
            self._saving |= dict.fromkeys(
                finished_gen_req_ids, self._transfers.watch_pending_saves()
            )
        saved = [request_id for request_id, saves in self._saving.items() if saves.done()]
        for request_id in saved:
            del self._saving[request_id]
        return saved, []


def _read_offload_config() -> OffloadConfig:
    return msgspec.json.decode(os.environ[CONFIG_ENV_VAR], type=OffloadConfig)


def _get_cache_salt(request: Any) -> str | None:
    """Return the request's cache salt, which older releases expose only as a number.

    If a release has neither attribute, this raises. That is safer than sharing salted blocks.
    """
    salt = request.cache_salt if hasattr(request, "cache_salt") else request.cache_salt_id
    return None if salt is None else str(salt)
