"""The running TensorRT-LLM engine."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial
from typing import Any

import tensorrt_llm
from tensorrt_llm.executor import utils as errors

from dyn_cli.backends.trtllm.events import CacheEvents
from dyn_cli.backends.trtllm.load import Loads
from dyn_cli.backends.trtllm.outputs import new_output
from dyn_cli.backends.trtllm.polling import poll
from dyn_cli.backends.trtllm.refusals import refused_fields
from dyn_cli.backends.trtllm.release import is_limited_release
from dyn_cli.backends.trtllm.sampling import Requests
from dyn_cli.core.blocks import CacheEvent
from dyn_cli.core.engine import EngineInfo, PublishEvents, RankLoad
from dyn_cli.core.errors import (
    ConfigError,
    DynError,
    EngineDied,
    EngineError,
    InvalidRequest,
)
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import EngineOutput, Request
from dyn_cli.core.tasks import wait_all
from dyn_cli.kvcache.events.translation import add_unplaced_counts

_EVENTS_INTERVAL_S = 0.01
_LOAD_INTERVAL_S = 0.1
_HEALTH_INTERVAL_S = 0.2
_DEATH = getattr(errors, "EngineDeadError", ())


class TrtllmEngine:
    def __init__(self, llm: Any, card: ModelCard, vocab_size: int) -> None:
        self._llm = llm
        args = llm.args
        ranks = args.tensor_parallel_size if args.enable_attention_dp else 1
        capacity: dict[str, int] = getattr(llm, "get_kv_cache_capacity", dict)() or {}
        page_size = capacity.get("tokensPerBlock") or args.kv_cache_config.tokens_per_block
        cache_tokens = capacity.get("maxNumBlocks", 0) * page_size
        self._requests = Requests(llm, card, vocab_size)
        self._events = CacheEvents(ranks, page_size)
        is_limited = is_limited_release()
        # The statistics of 1.2 name no rank, so every rank but the first would always look idle.
        covers_every_rank = ranks == 1 or not is_limited
        self._loads = Loads(ranks, has_statistics=args.enable_iter_perf_stats and covers_every_rank)
        self._is_healthy = getattr(llm, "_check_health", lambda: True)
        self._answered = asyncio.Event()
        self._died = asyncio.Event()
        if not (context_length := args.max_seq_len or card.context_length):
            raise ConfigError("The model does not state its context length. Pass --max_seq_len.")
        self.info = EngineInfo(
            backend="trtllm",
            version=tensorrt_llm.__version__,
            dp_size=ranks,
            block_size=self._events.block_size,
            blocks_per_rank=cache_tokens // self._events.block_size,
            prefix_caching=args.kv_cache_config.enable_block_reuse,
            cache_events=bool(args.kv_cache_config.event_buffer_max_size),
            # The engine shortens the context to fit its cache, and does not say so here.
            context_length=min(context_length, cache_tokens or context_length),
            vocab_size=vocab_size,
            refusals=refused_fields(args),
            reports_speculation=args.speculative_config is not None and not is_limited,
            grammar_backends=tuple(filter(None, [args.guided_decoding_backend])),
        )

    async def generate(self, request: Request) -> AsyncGenerator[EngineOutput, None]:
        result, sent = None, 0
        try:
            with self._loads.request(request.dp_rank):
                result = self._llm.generate_async(**self._requests.arguments(request))
                async for _ in result:
                    self._answered.set()
                    output = new_output(request, result, sent)
                    if output.token_ids or output.finish:
                        sent += len(output.token_ids)
                        yield output
        except (ValueError, RuntimeError) as error:
            raise await self._explained(error, request, sent) from error
        finally:
            if result is not None and not result.finished:
                with suppress(RuntimeError):  # a dead engine has nothing left to abort
                    result.abort()

    async def run(self, publish: PublishEvents) -> None:
        await wait_all(
            poll(self._is_healthy, self._note_health, _HEALTH_INTERVAL_S),
            self._watch_for_death(),
            self._follow_reports(publish),
        )

    def load(self) -> list[RankLoad]:
        return add_unplaced_counts(self._loads.current(), self._events.translators)

    def close(self) -> None:
        self._llm.shutdown()

    async def _explained(self, error: Exception, request: Request, sent: int) -> DynError:
        """The engine raises one type both for bad requests and for those that its crash ends."""
        if isinstance(error, _DEATH) or not await asyncio.to_thread(self._is_healthy):
            self._died.set()
            return EngineDied(str(error))
        if sent or not isinstance(error, ValueError | errors.RequestError):
            return EngineError(f"TensorRT-LLM failed: {error}")
        args, fix = self._llm.args, ""
        step_tokens = None if args.enable_chunked_prefill else args.max_num_tokens
        if step_tokens and len(request.token_ids) > step_tokens:
            fix = ". Shorten the prompt, or start dyn with --enable_chunked_prefill."
        return InvalidRequest(f"TensorRT-LLM refuses this request: {error}{fix}")

    def _note_health(self, is_healthy: bool) -> None:
        if not is_healthy:
            self._died.set()

    async def _watch_for_death(self) -> None:
        await self._died.wait()
        raise EngineDied("TensorRT-LLM's executor died")

    async def _follow_reports(self, publish: PublishEvents) -> None:
        def fetch_events() -> dict[int, list[CacheEvent]]:
            return self._events.translate(self._llm.get_kv_cache_events(timeout=0))

        def deliver(news: dict[int, list[CacheEvent]]) -> None:
            for dp_rank, events in news.items():
                publish(dp_rank, events)

        await self._answered.wait()  # it makes its queues for the first request
        args, polls = self._llm.args, []
        if args.kv_cache_config.event_buffer_max_size:
            polls.append(poll(fetch_events, deliver, _EVENTS_INTERVAL_S))
        if args.enable_iter_perf_stats:
            fetch_steps = partial(self._llm.get_stats, timeout=0)
            polls.append(poll(fetch_steps, self._loads.record, _LOAD_INTERVAL_S))
        await wait_all(*polls)
