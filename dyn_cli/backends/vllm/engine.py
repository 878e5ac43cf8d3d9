"""The running vLLM engine."""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import vllm
from msgspec.structs import replace
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import ZmqEventPublisher
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.prometheus import get_prometheus_registry

from dyn_cli.backends.common.sampling import convert_logprobs
from dyn_cli.backends.common.zmq_events import KvEventSubscriber
from dyn_cli.backends.vllm import BACKEND
from dyn_cli.backends.vllm.arguments import parse
from dyn_cli.backends.vllm.cache_groups import CacheGroups
from dyn_cli.backends.vllm.grammars import disable_grammar_backend_check, usable_backends
from dyn_cli.backends.vllm.kv_offload import add_connector, cannot_offload_layers
from dyn_cli.backends.vllm.model_config import reason, tokenizer_mode
from dyn_cli.backends.vllm.prefill_batching import PrefillBatcher, should_batch_prefills
from dyn_cli.backends.vllm.sampling import sampling_params
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.engine import EngineInfo, PublishEvents, RankLoad
from dyn_cli.core.errors import (
    ConfigError,
    EngineDied,
    EngineError,
    InvalidRequest,
    ServiceUnavailable,
)
from dyn_cli.core.features import NOT_GENERATIVE
from dyn_cli.core.grammar import GrammarBackend
from dyn_cli.core.request import EngineOutput, Request, Speculation
from dyn_cli.core.tasks import wait_all
from dyn_cli.kvcache.events.checkpoints import CheckpointTracker
from dyn_cli.kvcache.events.translation import HashTranslator, add_unplaced_counts

_HEALTH_INTERVAL_S = 0.2
_STATS_INTERVAL_S = 10
_AS_A_SERVER = UsageContext.OPENAI_API_SERVER  # picks the batch sizes that `vllm serve` has


def start(launch: EngineLaunch) -> "VllmEngine":
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # as `vllm serve` does
    args = parse(launch.args)
    args.device_ids = None  # the launcher has applied it, so this process sees only those GPUs
    if launch.offload:
        add_connector(args, launch)
    grammar_backends = usable_backends(launch, args.structured_outputs_config)
    args.max_logprobs = launch.card.max_logprobs
    args.served_model_name = list(launch.card.names)
    args.tokenizer_mode = tokenizer_mode(launch.card)
    args.kv_events_config = _events_config(launch.scratch_dir)
    if not any(arg.startswith("--seed") for arg in launch.args):
        args.seed = secrets.randbits(31)  # with vLLM's 0, all workers would draw the same answers
    speculates = any(map(vars(args).get, ("speculative_config", "spec_method", "spec_model")))
    per_request = "per_request_spec_decode_metrics"
    if launch.wants_speculation and speculates and vars(args).get(per_request) == "none":
        setattr(args, per_request, "summary")
    try:
        engine_args = AsyncEngineArgs.from_cli_args(args)
        config = engine_args.create_engine_config(usage_context=_AS_A_SERVER)
    except (ValueError, NotImplementedError, VLLMClientError) as error:
        raise ConfigError(f"vLLM rejects its settings: {reason(error)}") from error
    if config.model_config.runner_type != "generate":
        raise ConfigError(f"vLLM runs this as an embedding or scoring model. {NOT_GENERATIVE}")
    if launch.offload and (config.model_config.is_hybrid or config.model_config.is_attention_free):
        raise cannot_offload_layers()  # now, and not after the weights have loaded
    config.structured_outputs_config.reasoning_parser = ""  # it would hold dyn's grammars back

    launch.announce("loading weights")
    loads = [RankLoad()] * config.parallel_config.data_parallel_size
    llm = AsyncLLM.from_vllm_config(
        config,
        usage_context=_AS_A_SERVER,
        stat_loggers=[partial(_LoadLogger, loads)],
        enable_log_requests=args.enable_log_requests,
        aggregate_engine_logging=args.aggregate_engine_logging,
        disable_log_stats=args.disable_log_stats,
    )
    disable_grammar_backend_check(llm)
    if not getattr(llm.renderer.tokenizer, "is_tekken", True):
        # vLLM cannot give llguidance the SentencePiece tokenizers of Mistral's own format.
        grammar_backends = tuple(name for name in grammar_backends if name != "llguidance")
    adapters = {
        module.name: LoRARequest(
            module.name, number, module.path, is_3d_lora_weight=module.is_3d_lora_weight
        )
        for number, module in enumerate(args.lora_modules, 1)
    }
    batch_prefills = should_batch_prefills(config, launch.args)
    return VllmEngine(llm, config, loads, adapters, grammar_backends, batch_prefills=batch_prefills)


class VllmEngine:
    def __init__(
        self,
        llm: Any,
        config: Any,
        loads: list[RankLoad],
        adapters: dict[str, Any],
        grammar_backends: tuple[GrammarBackend, ...] = (),
        *,
        batch_prefills: bool = False,
    ) -> None:
        self._batchers = [PrefillBatcher() for _ in loads] if batch_prefills else []
        self._adapters = adapters
        self._llm = llm
        self._config = config
        self._loads = loads
        self._died = asyncio.Event()
        self._groups = CacheGroups(0, {})  # until `warm_up` can ask the engine core
        cache = config.cache_config
        page_size = getattr(cache, "effective_attention_block_size", None) or cache.block_size
        self._translators = [HashTranslator(page_size) for _ in loads]
        block_size = self._translators[0].block_size
        per_request = getattr(
            config.observability_config, "per_request_spec_decode_metrics", "none"
        )
        self.info = EngineInfo(
            backend="vllm",
            version=vllm.__version__,
            dp_size=len(loads),
            block_size=block_size,
            blocks_per_rank=cache.num_gpu_blocks * page_size // block_size // len(loads),
            prefix_caching=bool(cache.enable_prefix_caching),
            context_length=config.model_config.max_model_len,
            vocab_size=config.model_config.get_vocab_size(),
            adapters=tuple(adapters),
            refusals=_refusals(config),
            reports_speculation=per_request != "none",
            grammar_backends=grammar_backends,
            max_json_whitespace=0
            if config.structured_outputs_config.disable_any_whitespace
            else None,
        )

    async def generate(self, request: Request) -> AsyncGenerator[EngineOutput, None]:
        if self._batchers:
            batcher, load = self._batchers[request.dp_rank], self._loads[request.dp_rank]
            if delay := batcher.choose_delay(time.monotonic(), load.running):
                await asyncio.sleep(delay)
        try:
            results = self._llm.generate(
                tokens_input(request.token_ids, cache_salt=request.cache_salt),
                sampling_params(request),
                request.id,
                lora_request=self._adapters[request.adapter] if request.adapter else None,
                priority=request.sampling.priority,
                data_parallel_rank=request.dp_rank if self.info.dp_size > 1 else None,
            )
            async with aclosing(results):
                async for result in results:
                    if result.finished:  # or vLLM would log the request as aborted when closed
                        await anext(results, None)
                    yield _output(request, result)
        except VLLMClientError as error:
            raise InvalidRequest(str(error), getattr(error, "parameter", None)) from error
        except GracefulHTTPError as error:
            raise ServiceUnavailable(f"vLLM cannot serve the request: {error}") from error
        except Exception as error:
            if not self._llm.errored:
                raise
            self._died.set()
            raise EngineDied from error

    async def warm_up(self) -> None:
        metadata = await self._llm.engine_core.call_utility_async("get_kv_cache_group_metadata")
        self._groups = groups = CacheGroups.from_metadata(metadata)
        self.info = replace(self.info, needs_checkpoints=bool(groups.checkpoint_blocks))
        if groups.full_attention is None:
            # Such a cache keeps only the end of each prompt, so it covers more than its blocks.
            tokens = getattr(self._config.cache_config, "kv_cache_size_tokens", None) or 0
            blocks = max(
                self.info.blocks_per_rank, tokens // self.info.block_size // len(self._loads)
            )
            self.info = replace(self.info, cache_events=False, blocks_per_rank=blocks)
        for adapter in self._adapters.values():
            try:
                await self._llm.add_lora(adapter)
            except Exception as error:  # the engine's core sends only the text of its error
                raise ConfigError(
                    f"vLLM cannot load the adapter {adapter.lora_name}: {error}"
                ) from error

    async def run(self, publish: PublishEvents) -> None:
        followed = range(self.info.dp_size if self.info.cache_events else 0)
        ranks = [self._follower(n).run(partial(publish, n)) for n in followed]
        await wait_all(self._watch_health(), self._log_stats(), *ranks)

    def load(self) -> list[RankLoad]:
        return add_unplaced_counts(self._loads, self._translators)

    def metrics(self) -> list[Any]:
        families = get_prometheus_registry().collect()
        return [family for family in families if family.name.startswith("vllm:")]

    def close(self) -> None:
        self._llm.shutdown()

    def _follower(self, dp_rank: int) -> KvEventSubscriber:
        events, needed = self._config.kv_events_config, self._groups.checkpoint_blocks
        return KvEventSubscriber(
            ZmqEventPublisher.offset_endpoint_port(events.endpoint, dp_rank),
            ZmqEventPublisher.offset_endpoint_port(events.replay_endpoint, dp_rank),
            self._translators[dp_rank],
            self._groups.full_attention,
            CheckpointTracker(needed) if needed else None,
        )

    async def _watch_health(self) -> None:
        while not self._llm.errored:  # an idle vLLM has nothing to wait on
            with suppress(TimeoutError):
                await asyncio.wait_for(self._died.wait(), _HEALTH_INTERVAL_S)
        raise EngineDied("vLLM's engine core died")

    async def _log_stats(self) -> None:
        while True:
            await asyncio.sleep(_STATS_INTERVAL_S)
            await self._llm.do_log_stats()


class _LoadLogger:
    """A stat logger for one rank, by vLLM's duck-typed interface."""

    def __init__(self, loads: list[RankLoad], _config: Any, dp_rank: int = 0) -> None:
        self._loads = loads
        self._dp_rank = dp_rank

    def record(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
        if stats := scheduler_stats:
            total = self._loads[self._dp_rank].speculation
            if step := getattr(stats, "spec_decoding_stats", None):
                new = Speculation(step.num_drafts, step.num_draft_tokens, step.num_accepted_tokens)
                total = total + new if total else new
            load = RankLoad(stats.num_running_reqs, stats.num_waiting_reqs, total)
            self._loads[self._dp_rank] = load

    def __getattr__(self, name: str) -> Any:
        """The other hooks, which differ between versions, have nothing to do."""
        return lambda *_, **__: None


def _refusals(config: Any) -> dict[str, str]:
    refusals = {}
    if config.scheduler_config.policy != "priority":  # it would take one and ignore it
        refusals["priority"] = BACKEND.features.notes["priority"]
    if config.model_config.skip_tokenizer_init or config.model_config.is_diffusion:
        refusals["structured_outputs"] = "It needs a tokenizer, and a model that writes in order."
    return refusals


def _output(request: Request, result: Any) -> EngineOutput:
    (output,) = result.outputs
    if output.finish_reason not in (None, "stop", "length"):
        raise EngineError(f"vLLM ended the request: {output.finish_reason}.")
    speculation = None
    if metrics := getattr(output, "spec_decode_metrics", None):
        accepted = sum(length * steps for length, steps in enumerate(metrics.histogram))
        speculation = Speculation(sum(metrics.histogram), metrics.num_draft_tokens, accepted)
    prompt = result.prompt_logprobs
    return EngineOutput(
        list(output.token_ids),
        output.finish_reason,
        result.num_cached_tokens or 0,
        list(map(convert_logprobs, output.token_ids, output.logprobs or ())),
        list(map(convert_logprobs, request.token_ids[1:], prompt[1:])) if prompt else None,
        speculation,
    )


def _events_config(scratch_dir: Path) -> Any:
    # Events hold prompts, so they go over private sockets and not TCP. vLLM derives the endpoints
    # of further ranks only from TCP ones and from those with "inproc" in their name.
    return KVEventsConfig(
        enable_kv_cache_events=True,
        endpoint=f"ipc://{scratch_dir}/inproc-kv",
        replay_endpoint=f"ipc://{scratch_dir}/inproc-replay",
    )
