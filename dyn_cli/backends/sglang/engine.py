"""dyn's `Engine` interface on top of a running `sglang.Engine`."""

import asyncio
import os
import signal
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

import sglang
from msgspec.structs import replace
from sglang.srt.disaggregation.kv_events import ZmqEventPublisher
from sglang.srt.managers import io_struct

from dyn_cli.backends.common.zmq_events import KvEventSubscriber
from dyn_cli.backends.sglang import BACKEND, pooling
from dyn_cli.backends.sglang.disaggregation import RoomAssigner
from dyn_cli.backends.sglang.media import MediaConverter
from dyn_cli.backends.sglang.sampling import build_generate_kwargs, convert_output
from dyn_cli.core.engine import EngineInfo, PublishEvents, RankLoad
from dyn_cli.core.errors import (
    ConfigError,
    EngineDied,
    InvalidRequest,
    LaunchError,
    RequestError,
)
from dyn_cli.core.kv_offload import TierStats
from dyn_cli.core.media import MediaExpansion, MediaItem
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.model_tasks import ModelTask
from dyn_cli.core.request import EngineOutput, Request, Sampling
from dyn_cli.core.revision import build_unloaded_adapter_error
from dyn_cli.core.tasks import wait_all, wait_first
from dyn_cli.kvcache.events.translation import HashTranslator, add_unplaced_counts

_LOAD_INTERVAL_S = 0.1
_WARM_UP_TOKENS = 4
_WARM_UP_STEPS = 2  # one prefill and one decode


class SglangEngine:
    """A running SGLang, with all of its data-parallel ranks."""

    def __init__(
        self,
        engine: Any,
        card: ModelCard,
        adapters: tuple[str, ...],
        events_endpoint: str,
        replay_endpoint: str,
    ) -> None:
        self._engine = engine
        self._card = card
        self._adapters = set(adapters)
        self._media = MediaConverter(engine)
        self._manager = engine.tokenizer_manager
        self._endpoints = events_endpoint, replay_endpoint
        self._child_died = asyncio.Event()
        settings = engine.server_args.resolved_dict()
        self.has_reporters = bool(settings["hicache_storage_backend"])
        """Whether dyn's tiers report to the worker. The host tier is SGLang's own and does not."""
        task: ModelTask = "classify" if card.task == "classify" else "embed"
        if self._manager.is_generation:
            task = "generate"
        self._skips_warm_up = settings["skip_server_warmup"] or task != "generate"
        has_role = settings["disaggregation_mode"] != "null"
        self._rooms = RoomAssigner(settings) if has_role else None
        self._priority_sign = None
        if settings["enable_priority_scheduling"]:
            self._priority_sign = 1 if settings["schedule_low_priority_values_first"] else -1
        dp_size = settings["dp_size"] * settings.get("attn_dp_size", 1)
        page_size = settings["page_size"] * settings.get("dcp_size", 1)
        self._translators = [HashTranslator(page_size) for _ in range(dp_size)]
        self._loads = [RankLoad()] * dp_size
        self._tokens_from_host = [0] * dp_size
        block_size = self._translators[0].block_size
        cache_tokens = engine._scheduler_init_result.scheduler_infos[0]["max_total_num_tokens"]
        context_length, max_prompt_tokens = _compute_limits(self._manager, cache_tokens, page_size)
        unsupported = _list_unsupported_fields(settings)
        has_grammars = "structured_outputs" not in unsupported
        self.info = EngineInfo(
            backend="sglang",
            version=sglang.__version__,
            dp_size=dp_size,
            block_size=block_size,
            blocks_per_rank=cache_tokens // block_size,
            prefix_caching=not settings["disable_radix_cache"],
            context_length=context_length if task == "generate" else max_prompt_tokens,
            max_prompt_tokens=max_prompt_tokens,
            vocab_size=self._manager.model_config.vocab_size,
            adapters=adapters,
            max_running=settings["max_running_requests"],
            refusals=unsupported,
            task=task,
            handoff_format=self._rooms.handoff_format if self._rooms else {},
            needs_handoff=bool(self._rooms and self._rooms.is_decode),
            can_sleep=settings["enable_memory_saver"] and settings["enable_weights_cpu_backup"],
            media=self._media.read_limits(),
            hashes_media=self._media.has_labels,
            reports_speculation=bool(settings["speculative_algorithm"]),
            grammar_backends=(settings["grammar_backend"],) if has_grammars else (),
            max_json_whitespace=(
                0
                if settings["constrained_json_disable_any_whitespace"]
                else settings.get("constrained_json_max_whitespace_cnt")
            ),
        )

    async def warm_up(self) -> None:
        """Run a request on each rank, as SGLang's own server does, to compile lazy kernels."""
        # SGLang installs signal handlers when it first sees the event loop. That must happen
        # before dyn installs its own. SGLang's child processes send SIGQUIT when they fail.
        self._manager.auto_create_handle_loop()
        asyncio.get_running_loop().add_signal_handler(signal.SIGQUIT, self._child_died.set)
        if not self._skips_warm_up:
            requests = wait_all(*map(self._warm_up_rank, range(self.info.dp_size)))
            await wait_first(requests, self._watch_children())
        await self._manager.freeze_gc()

    async def _warm_up_rank(self, dp_rank: int) -> None:
        # The request is shorter than a block, so it leaves nothing for the router or a KV tier.
        sampling = Sampling(max_tokens=_WARM_UP_STEPS, temperature=0, ignore_eos=True)
        prompt = list(range(10, 10 + _WARM_UP_TOKENS))
        request = Request(
            id="warm-up", token_ids=prompt, sampling=sampling, dp_rank=dp_rank, cache_salt="warm-up"
        )
        if self._rooms:
            request = replace(request, handoff=self._rooms.create_warm_up_handoff(dp_rank))
        try:
            async for _ in self.generate(request):
                pass
        except RequestError as error:
            raise LaunchError(f"SGLang's warm-up request failed: {error}") from error

    async def generate(self, request: Request) -> AsyncGenerator[EngineOutput, None]:
        if request.adapter and request.adapter not in self._adapters:  # SGLang would load it again.
            raise build_unloaded_adapter_error()
        kwargs = build_generate_kwargs(request, self._priority_sign)
        if request.media:
            kwargs |= await self._media.build_kwargs(request.media)
        if request.trace_headers:
            kwargs["external_trace_header"] = request.trace_headers
        if self._rooms:
            if request.prefills_only:
                request = replace(request, handoff=self._rooms.create_handoff(request.dp_rank))
                yield EngineOutput([], handoff=request.handoff)
            kwargs |= self._rooms.build_kwargs(request)
        sampling = request.sampling
        try:
            # Closing the stream aborts the request.
            async with aclosing(await self._engine.async_generate(**kwargs)) as chunks:
                is_first = True
                async for chunk in chunks:
                    if is_first:
                        self._count_loaded_tokens(request.dp_rank, chunk["meta_info"])
                    yield convert_output(sampling, chunk["output_ids"], chunk["meta_info"])
                    if is_first:  # every chunk repeats the prompt's logprobs and cache counts
                        is_first, sampling = False, replace(sampling, prompt_logprobs=None)
        except ValueError as error:
            raise InvalidRequest(f"SGLang rejects this request: {error}") from error

    async def expand_media(self, item: MediaItem, placeholder: list[int]) -> MediaExpansion:
        return await self._media.expand(item, placeholder)

    async def pool(self, request: Request) -> Sequence[float]:
        return await pooling.pool(self._manager, self._card, request)

    async def load_adapter(self, name: str, path: str) -> None:
        result = await self._engine.async_load_lora_adapter(name, path)
        if not result.success:
            raise ConfigError(
                f"SGLang cannot load the LoRA adapter: {result.error_message.rstrip('.')}. "
                + BACKEND.features.notes["runtime_lora"]
            )
        self._adapters.add(name)

    async def unload_adapter(self, name: str) -> None:
        self._adapters.remove(name)
        await self._engine.async_unload_lora_adapter(name)

    async def update_weights(self, path: str) -> None:
        request = io_struct.UpdateWeightFromDiskReqInput(model_path=path)
        succeeded, message, *_ = await self._manager.update_weights_from_disk(request, None)
        if not succeeded:
            raise LaunchError(message)

    async def reset_prefix_cache(self) -> bool:
        return bool((await self._manager.flush_cache()).success)

    async def sleep(self) -> None:
        request = io_struct.ReleaseMemoryOccupationReqInput()
        await self._manager.release_memory_occupation(request, None)

    async def wake(self) -> None:
        request = io_struct.ResumeMemoryOccupationReqInput()
        await self._manager.resume_memory_occupation(request, None)

    async def run(self, publish: PublishEvents) -> None:
        ranks = range(self.info.dp_size)
        subscriptions = [self._forward_cache_events(dp_rank, publish) for dp_rank in ranks]
        await wait_all(self._watch_children(), self._poll_loads(), *subscriptions)

    def load(self) -> list[RankLoad]:
        return add_unplaced_counts(self._loads, self._translators)

    def metrics(self) -> list[Any]:
        """Return the metrics that SGLang's processes write to a directory with --enable-metrics."""
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return []
        from prometheus_client.multiprocess import MultiProcessCollector

        return list(MultiProcessCollector(None).collect())  # type: ignore[no-untyped-call]

    def close(self) -> None:
        self._engine.shutdown()

    def _count_loaded_tokens(self, dp_rank: int, meta_info: Mapping[str, Any]) -> None:
        """Count the prompt tokens that HiCache loaded. Disk hits pass through the host tier too."""
        cached = meta_info.get("cached_tokens_details") or {}
        self._tokens_from_host[dp_rank] += (cached.get("host") or 0) + (cached.get("storage") or 0)

    async def _forward_cache_events(self, dp_rank: int, publish: PublishEvents) -> None:
        events, replay = (
            ZmqEventPublisher.offset_endpoint_port(endpoint, dp_rank)
            for endpoint in self._endpoints
        )
        subscriber = KvEventSubscriber(events, replay, self._translators[dp_rank])
        await subscriber.run(partial(publish, dp_rank))

    async def _watch_children(self) -> None:
        await self._child_died.wait()
        raise EngineDied("one of SGLang's processes died")

    async def _poll_loads(self) -> None:
        while True:
            for rank in await self._manager.get_loads():
                loaded = self._tokens_from_host[rank.dp_rank] // self.info.block_size
                self._loads[rank.dp_rank] = RankLoad(
                    rank.num_running_reqs,
                    rank.num_waiting_reqs,
                    tiers={"host": TierStats(loaded_blocks=loaded)} if loaded else {},
                )
            await asyncio.sleep(_LOAD_INTERVAL_S)


def _compute_limits(manager: Any, cache_tokens: int, page_size: int) -> tuple[int, int]:
    """Return the most tokens that SGLang can serve in a whole sequence, and in a prompt."""
    if hasattr(manager, "max_req_len"):
        max_sequence, max_prompt = manager.max_req_len, manager.max_req_input_len
    else:  # before SGLang 1.0
        max_sequence = min(manager.context_len, cache_tokens) - 2
        max_prompt = manager.max_req_input_len - 1
    # SGLang accepts a request that would fill its whole cache, but never finds room to start it.
    max_sequence = min(max_sequence, cache_tokens - 2 * page_size - 1)
    return max_sequence - manager.num_reserved_tokens, max_prompt


def _list_unsupported_fields(settings: Mapping[str, Any]) -> dict[str, str]:
    """Map each request field that this configuration does not support to the reason."""
    notes, unsupported = BACKEND.features.notes, {}
    if not settings["enable_priority_scheduling"]:
        unsupported["priority"] = notes["priority"]
    if settings["disaggregation_mode"] != "null":
        unsupported["prompt_logprobs"] = "SGLang's decode workers do not compute the prompt."
    if settings["speculative_algorithm"]:
        unsupported["min_p"] = notes["min_p"]
    if sglang.__version__.startswith("0.5.") and not settings["enable_deterministic_inference"]:
        unsupported["seed"] = notes["seed"]  # SGLang would accept a seed and ignore it
    if settings["grammar_backend"] == "none" or settings["skip_tokenizer_init"]:
        unsupported["structured_outputs"] = (
            "SGLang is running without a grammar backend or without a tokenizer."
        )
    return unsupported
