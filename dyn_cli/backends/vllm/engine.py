"""dyn's `Engine` interface on top of a running `AsyncLLM`."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from functools import partial
from itertools import count
from typing import Any, NoReturn

import vllm
from msgspec.structs import replace
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.pooling_params import PoolingParams
from vllm.v1.metrics.prometheus import get_prometheus_registry

from dyn_cli.backends.vllm import BACKEND
from dyn_cli.backends.vllm.kv_events import CacheGroups, build_subscriber
from dyn_cli.backends.vllm.media import MediaRenderer
from dyn_cli.backends.vllm.nixl import build_split_params, describe_handoff_format, read_handoff
from dyn_cli.backends.vllm.prefill_batching import PrefillBatcher
from dyn_cli.backends.vllm.sampling import build_sampling_params, convert_output
from dyn_cli.core.engine import EngineInfo, PublishEvents, RankLoad
from dyn_cli.core.errors import ConfigError, EngineDied, InvalidRequest, ServiceUnavailable
from dyn_cli.core.grammar import GrammarBackend
from dyn_cli.core.media import MediaExpansion, MediaItem
from dyn_cli.core.model_tasks import ModelTask
from dyn_cli.core.request import EngineOutput, Request, Speculation
from dyn_cli.core.revision import build_unloaded_adapter_error
from dyn_cli.core.tasks import wait_all
from dyn_cli.kvcache.events.translation import HashTranslator, add_unplaced_counts

_HEALTH_INTERVAL_S = 0.2
_STATS_INTERVAL_S = 10
_TASKS: dict[str, ModelTask] = {
    "generate": "generate",
    "transcription": "transcribe",
    "classify": "classify",
    "embed": "embed",
}


class VllmEngine:
    """A running vLLM, with all of its data-parallel ranks.

    `loads` has one entry for each rank, which that rank's `LoadStatLogger` keeps up to date.
    """

    def __init__(
        self,
        llm: Any,
        config: Any,
        loads: list[RankLoad],
        adapters: dict[str, Any],
        grammar_backends: tuple[GrammarBackend, ...] = (),
        *,
        batch_prefills: bool = False,
        uses_nixl: bool = False,
    ) -> None:
        self._llm = llm
        self._config = config
        self._loads = loads
        self._adapters = adapters
        self._adapter_ids = count(len(adapters) + 1)
        self._publish: PublishEvents = lambda dp_rank, events: None
        self._media = MediaRenderer(llm, config.model_config)
        self._batchers = [PrefillBatcher() for _ in loads] if batch_prefills else []
        self._traces = bool(config.observability_config.otlp_traces_endpoint)
        self._died = asyncio.Event()
        self._groups = CacheGroups(0, {})  # a placeholder until `warm_up` asks the engine core
        cache = config.cache_config
        page_size = getattr(cache, "effective_attention_block_size", None) or cache.block_size
        self._translators = [HashTranslator(page_size) for _ in loads]
        block_size = self._translators[0].block_size
        spec_decode_metrics = getattr(
            config.observability_config, "per_request_spec_decode_metrics", "none"
        )
        forbids_whitespace = config.structured_outputs_config.disable_any_whitespace
        self.info = EngineInfo(
            backend="vllm",
            version=vllm.__version__,
            dp_size=len(loads),
            block_size=block_size,
            blocks_per_rank=(cache.num_gpu_blocks or 0) * page_size // block_size // len(loads),
            prefix_caching=bool(cache.enable_prefix_caching),
            context_length=config.model_config.max_model_len,
            vocab_size=config.model_config.get_vocab_size(),
            adapters=tuple(adapters),
            refusals=_list_unsupported_fields(config),
            reports_speculation=spec_decode_metrics != "none",
            grammar_backends=grammar_backends,
            max_json_whitespace=0 if forbids_whitespace else None,
            max_running=config.scheduler_config.max_num_seqs,
            media=self._media.read_limits(),
            hashes_media=True,
            can_sleep=config.model_config.enable_sleep_mode,
            handoff_format=describe_handoff_format(config) if uses_nixl else {},
        )

    async def warm_up(self) -> None:
        """Finish the start-up steps that need an event loop."""
        await self._read_task()
        if self.info.prefix_caching:
            await self._read_cache_groups()
        for adapter in self._adapters.values():
            await self._add_lora(adapter)

    async def generate(self, request: Request) -> AsyncGenerator[EngineOutput, None]:
        if self._batchers:
            batcher, load = self._batchers[request.dp_rank], self._loads[request.dp_rank]
            delay_s = batcher.choose_delay(time.monotonic(), load.running)
            if delay_s:
                await asyncio.sleep(delay_s)
        try:
            if request.media:
                prompt = await self._media.build_prompt(request)
            else:
                prompt = tokens_input(request.token_ids, cache_salt=request.cache_salt)
            is_split = request.prefills_only or request.handoff
            params = build_split_params(request) if is_split else build_sampling_params(request)
            results = self._llm.generate(prompt, params, request.id, **self._build_options(request))
            async with aclosing(results):
                async for result in results:
                    if result.finished:
                        # Exhaust the generator. If it were closed, vLLM would log an abort.
                        await anext(results, None)
                    output = convert_output(request, result)
                    if request.prefills_only:
                        output = replace(output, handoff=read_handoff(result))
                    yield output
        except Exception as error:
            self._raise_converted(error)

    async def expand_media(self, item: MediaItem, placeholder: list[int]) -> MediaExpansion:
        return await self._media.expand(item, placeholder)

    async def pool(self, request: Request) -> Sequence[float]:
        assert request.pooling
        params = PoolingParams(task=self.info.task, use_activation=request.pooling.use_activation)
        if request.pooling.second_segment is not None:
            segment = request.pooling.second_segment, len(request.token_ids)
            params.extra_kwargs = {"compressed_token_type_ids": segment}
        prompt = tokens_input(request.token_ids, cache_salt=request.cache_salt)
        try:
            # `AsyncLLM.encode` cannot be given a data-parallel rank.
            queue = await self._llm.add_request(
                request.id, prompt, params, **self._build_options(request)
            )
            try:
                values: list[float] = (await queue.get()).outputs.data.flatten().tolist()
            except asyncio.CancelledError:
                await self._llm.abort(queue.request_id, internal=True)
                raise
            finally:
                queue.close()
        except Exception as error:
            self._raise_converted(error)
        return values

    async def load_adapter(self, name: str, path: str) -> None:
        if not self._config.lora_config:
            raise ConfigError(
                "vLLM loads LoRA adapters only if dyn was started with --enable-lora."
            )
        adapter = LoRARequest(name, next(self._adapter_ids), path)
        await self._add_lora(adapter)
        self._adapters[name] = adapter

    async def unload_adapter(self, name: str) -> None:
        await self._llm.remove_lora(self._adapters.pop(name).lora_int_id)

    async def update_weights(self, path: str) -> None:
        await self._llm.pause_generation(mode="wait", clear_cache=True)
        await self._llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
        await self._llm.resume_generation()
        self._publish_cleared()

    async def reset_prefix_cache(self) -> bool:
        return bool(await self._llm.reset_prefix_cache())

    async def sleep(self) -> None:
        await self._llm.sleep(1)  # Level 1 keeps the weights in host memory.
        self._publish_cleared()

    async def wake(self) -> None:
        await self._llm.wake_up()

    def _publish_cleared(self) -> None:
        """Say at once that the cache is empty. vLLM would say so only with its next request."""
        for dp_rank, translator in enumerate(self._translators):
            self._publish(dp_rank, [translator.clear()])

    async def _add_lora(self, adapter: Any) -> None:
        try:
            await self._llm.add_lora(adapter)
        except Exception as error:  # the engine core sends only the text of its error
            name = adapter.lora_name.partition("@")[0]
            raise ConfigError(f"vLLM cannot load the LoRA adapter {name}: {error}") from error

    def _build_options(self, request: Request) -> dict[str, Any]:
        if request.adapter and request.adapter not in self._adapters:
            raise build_unloaded_adapter_error()
        return {
            "lora_request": self._adapters[request.adapter] if request.adapter else None,
            "trace_headers": request.trace_headers if self._traces else None,
            "priority": request.sampling.priority,
            "data_parallel_rank": request.dp_rank if self.info.dp_size > 1 else None,
        }

    def _raise_converted(self, error: Exception) -> NoReturn:
        """Raise dyn's error for one of vLLM's."""
        if isinstance(error, VLLMClientError):
            raise InvalidRequest(str(error), getattr(error, "parameter", None)) from error
        if isinstance(error, GracefulHTTPError):
            raise ServiceUnavailable(f"vLLM cannot serve the request: {error}") from error
        if not self._llm.errored:
            raise error
        self._died.set()
        raise EngineDied from error

    async def run(self, publish: PublishEvents) -> None:
        self._publish = publish
        ranks = range(self.info.dp_size if self.info.cache_events else 0)
        subscriptions = [self._forward_cache_events(dp_rank, publish) for dp_rank in ranks]
        await wait_all(self._watch_health(), self._log_stats(), *subscriptions)

    def load(self) -> list[RankLoad]:
        return add_unplaced_counts(self._loads, self._translators)

    def metrics(self) -> list[Any]:
        """Return vLLM's own Prometheus metric families."""
        families = get_prometheus_registry().collect()
        return [family for family in families if family.name.startswith("vllm:")]

    def close(self) -> None:
        self._llm.shutdown()

    async def _read_task(self) -> None:
        supported = await self._llm.get_supported_tasks()
        task = next((ours for theirs, ours in _TASKS.items() if theirs in supported), None)
        if task is None:
            raise ConfigError(
                f"vLLM runs this model for {' and '.join(supported)}, for which dyn has no route. "
                "Pass --convert embed or --convert classify, or use vLLM's own server."
            )
        if task == "transcribe" and not self._config.model_config.is_encoder_decoder:
            raise ConfigError("Of the speech recognition models, dyn serves only Whisper.")
        self.info = replace(self.info, task=task)

    async def _read_cache_groups(self) -> None:
        """Ask the engine core for the model's KV cache groups, and update `info` to match."""
        metadata = await self._llm.engine_core.call_utility_async("get_kv_cache_group_metadata")
        self._groups = groups = CacheGroups.from_metadata(metadata)
        self.info = replace(self.info, needs_checkpoints=bool(groups.checkpoint_blocks))
        if groups.full_attention is None:
            # This cache keeps only the end of each prompt, so it covers more tokens than it holds.
            tokens = getattr(self._config.cache_config, "kv_cache_size_tokens", None) or 0
            covered_blocks = tokens // self.info.block_size // self.info.dp_size
            blocks = max(self.info.blocks_per_rank, covered_blocks)
            self.info = replace(self.info, cache_events=False, blocks_per_rank=blocks)

    async def _forward_cache_events(self, dp_rank: int, publish: PublishEvents) -> None:
        subscriber = build_subscriber(
            self._config.kv_events_config, dp_rank, self._translators[dp_rank], self._groups
        )
        await subscriber.run(partial(publish, dp_rank))

    async def _watch_health(self) -> None:
        """Raise `EngineDied` when the engine core dies. An idle `AsyncLLM` can only be polled."""
        while not self._llm.errored:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._died.wait(), _HEALTH_INTERVAL_S)
        raise EngineDied("vLLM's engine core died")

    async def _log_stats(self) -> None:
        while True:
            await asyncio.sleep(_STATS_INTERVAL_S)
            await self._llm.do_log_stats()


class LoadStatLogger:
    """A vLLM stat logger that records one rank's request counts and speculative decoding totals."""

    def __init__(self, loads: list[RankLoad], _config: Any, dp_rank: int = 0) -> None:
        self._loads = loads
        self._dp_rank = dp_rank

    def record(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
        if not scheduler_stats:
            return
        total = self._loads[self._dp_rank].speculation
        step = getattr(scheduler_stats, "spec_decoding_stats", None)
        if step:
            new = Speculation(step.num_drafts, step.num_draft_tokens, step.num_accepted_tokens)
            total = total + new if total else new
        self._loads[self._dp_rank] = RankLoad(
            scheduler_stats.num_running_reqs, scheduler_stats.num_waiting_reqs, total
        )

    def __getattr__(self, name: str) -> Any:
        """Ignore the stat logger's other hooks, which differ between vLLM releases."""
        return lambda *_, **__: None


def _list_unsupported_fields(config: Any) -> dict[str, str]:
    """Map each request field that this configuration does not support to the reason."""
    unsupported = {}
    if config.scheduler_config.policy != "priority":
        # With any other policy, vLLM accepts a priority and ignores it.
        unsupported["priority"] = BACKEND.features.notes["priority"]
    if config.model_config.skip_tokenizer_init or config.model_config.is_diffusion:
        unsupported["structured_outputs"] = (
            "vLLM cannot enforce a grammar with --skip-tokenizer-init or on a diffusion model."
        )
    if config.model_config.skip_tokenizer_init:  # vLLM would accept the words and ignore them.
        unsupported["bad_words"] = "vLLM cannot ban words with --skip-tokenizer-init."
    return unsupported
