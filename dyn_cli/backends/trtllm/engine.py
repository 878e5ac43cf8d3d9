"""dyn's `Engine` interface on top of a running `tensorrt_llm.LLM`."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import tensorrt_llm
from msgspec.structs import replace
from tensorrt_llm.executor import utils as errors

from dyn_cli.backends.common.media import build_media_error, decode_image
from dyn_cli.backends.trtllm.disaggregation import (
    build_split_kwargs,
    describe_handoff_format,
    read_handoff,
)
from dyn_cli.backends.trtllm.release import is_limited_release, list_unsupported_fields
from dyn_cli.backends.trtllm.reports import CacheEventConverter, LoadTracker, poll
from dyn_cli.backends.trtllm.sampling import RequestConverter, convert_output
from dyn_cli.core.blocks import CacheEvent
from dyn_cli.core.engine import EngineInfo, PublishEvents, RankLoad
from dyn_cli.core.errors import (
    ConfigError,
    DynError,
    EngineDied,
    EngineError,
    InvalidRequest,
)
from dyn_cli.core.media import MediaExpansion, MediaItem
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import EngineOutput, Request
from dyn_cli.core.tasks import TaskSet, wait_all
from dyn_cli.kvcache.events.translation import add_unplaced_counts

_EVENTS_INTERVAL_S = 0.01
_LOAD_INTERVAL_S = 0.1
_HEALTH_INTERVAL_S = 0.2
_TRANSFER_TIMEOUT_S = 60
_ENGINE_DEAD_ERROR = getattr(errors, "EngineDeadError", ())  # not in every release


class TrtllmEngine:
    """A running TensorRT-LLM, with all of its attention data-parallel ranks."""

    def __init__(
        self, llm: Any, card: ModelCard, vocab_size: int, *, has_role: bool = False
    ) -> None:
        self._llm = llm
        self._late_aborts = TaskSet(logs_errors=True)
        args = llm.args
        ranks = args.tensor_parallel_size if args.enable_attention_dp else 1
        capacity: dict[str, int] = getattr(llm, "get_kv_cache_capacity", dict)() or {}
        page_size = capacity.get("tokensPerBlock") or args.kv_cache_config.tokens_per_block
        cache_tokens = capacity.get("maxNumBlocks", 0) * page_size
        self._requests = RequestConverter(llm, card, vocab_size)
        self._events = CacheEventConverter(ranks, page_size)
        is_limited = is_limited_release()
        # TensorRT-LLM 1.2's statistics name no rank, so all but the first would always look idle.
        covers_every_rank = ranks == 1 or not is_limited
        self._loads = LoadTracker(
            ranks, has_statistics=args.enable_iter_perf_stats and covers_every_rank
        )
        self._is_healthy = getattr(llm, "_check_health", lambda: True)
        self._has_output = asyncio.Event()
        self._died = asyncio.Event()
        context_length = args.max_seq_len or card.context_length
        if not context_length:
            raise ConfigError("The model does not state its context length. Pass --max_seq_len.")
        self.info = EngineInfo(
            backend="trtllm",
            version=tensorrt_llm.__version__,
            dp_size=ranks,
            block_size=self._events.block_size,
            blocks_per_rank=cache_tokens // self._events.block_size,
            prefix_caching=args.kv_cache_config.enable_block_reuse,
            cache_events=bool(args.kv_cache_config.event_buffer_max_size),
            # The engine shortens the context to fit its cache, without updating `max_seq_len`.
            context_length=min(context_length, cache_tokens or context_length),
            vocab_size=vocab_size,
            max_running=args.max_batch_size and args.max_batch_size * args.pipeline_parallel_size,
            refusals=list_unsupported_fields(args),
            reports_speculation=args.speculative_config is not None and not is_limited,
            grammar_backends=tuple(filter(None, [args.guided_decoding_backend])),
            media={"image": sys.maxsize},
            handoff_format=describe_handoff_format(args) if has_role else {},
        )

    async def expand_media(self, item: MediaItem, placeholder: list[int]) -> MediaExpansion:
        prompt = {"prompt": self._llm.tokenizer.decode(placeholder)} | await _load_images([item])
        params = tensorrt_llm.SamplingParams(add_special_tokens=False)
        try:
            token_ids, _ = await asyncio.to_thread(self._llm.input_processor, prompt, params)
        except ValueError as error:
            raise build_media_error(item, f"was rejected by TensorRT-LLM: {error}") from error
        return MediaExpansion(list(token_ids), 0, len(token_ids))

    async def generate(self, request: Request) -> AsyncGenerator[EngineOutput, None]:
        result, sent = None, 0
        images = await _load_images(request.media) if request.media else None
        try:
            with self._loads.track_request(request.dp_rank):
                kwargs = self._requests.build_generate_kwargs(request)
                if request.trace_headers:
                    kwargs["trace_headers"] = request.trace_headers
                if self.info.handoff_format:
                    kwargs |= build_split_kwargs(request)
                if images:
                    # The engine decodes these tokens and encodes the text again, with the images.
                    kwargs["inputs"] = {"prompt_token_ids": request.token_ids} | images
                    kwargs["sampling_params"].add_special_tokens = False
                result = self._llm.generate_async(**kwargs)
                async for _ in result:
                    self._has_output.set()
                    output = convert_output(request, result, sent)
                    if request.prefills_only and result.finished:
                        yield replace(output, handoff=read_handoff(result))
                    elif output.token_ids or output.finish:
                        sent += len(output.token_ids)
                        yield output
        except (ValueError, RuntimeError) as error:
            raise await self._classify_error(error, request, sent) from error
        finally:
            if result is not None and not result.finished:
                if request.handoff and not sent:
                    self._late_aborts.start(_abort_after_transfer(result))
                else:
                    _abort(result)

    async def run(self, publish: PublishEvents) -> None:
        await wait_all(
            poll(self._is_healthy, self._record_health, _HEALTH_INTERVAL_S),
            self._watch_for_death(),
            self._poll_reports(publish),
        )

    def load(self) -> list[RankLoad]:
        return add_unplaced_counts(self._loads.get_loads(), self._events.translators)

    def close(self) -> None:
        self._llm.shutdown()

    async def _classify_error(self, error: Exception, request: Request, sent: int) -> DynError:
        """Decide whether an error means a dead engine, a failed request or an invalid request.

        The engine raises the same type for an invalid request and for one that its crash ended.
        """
        if isinstance(error, _ENGINE_DEAD_ERROR) or not await asyncio.to_thread(self._is_healthy):
            self._died.set()
            return EngineDied(str(error))
        if sent or not isinstance(error, ValueError | errors.RequestError):
            return EngineError(f"TensorRT-LLM failed: {error}")
        args, fix = self._llm.args, ""
        step_tokens = None if args.enable_chunked_prefill else args.max_num_tokens
        if step_tokens and len(request.token_ids) > step_tokens:
            fix = ". Shorten the prompt, or start dyn with --enable_chunked_prefill."
        return InvalidRequest(f"TensorRT-LLM rejects this request: {error}{fix}")

    def _record_health(self, is_healthy: bool) -> None:
        if not is_healthy:
            self._died.set()

    async def _watch_for_death(self) -> None:
        await self._died.wait()
        raise EngineDied("TensorRT-LLM's executor died")

    async def _poll_reports(self, publish: PublishEvents) -> None:
        def fetch_events() -> dict[int, list[CacheEvent]]:
            return self._events.convert(self._llm.get_kv_cache_events(timeout=0))

        def deliver(by_rank: dict[int, list[CacheEvent]]) -> None:
            for dp_rank, events in by_rank.items():
                publish(dp_rank, events)

        await self._has_output.wait()  # the engine creates its queues for the first request
        args, polls = self._llm.args, []
        if args.kv_cache_config.event_buffer_max_size:
            polls.append(poll(fetch_events, deliver, _EVENTS_INTERVAL_S))
        if args.enable_iter_perf_stats:
            fetch_steps = partial(self._llm.get_stats, timeout=0)
            polls.append(poll(fetch_steps, self._loads.record, _LOAD_INTERVAL_S))
        await wait_all(*polls)


def _abort(result: Any) -> None:
    with suppress(RuntimeError):  # a dead engine has nothing left to abort
        result.abort()


async def _abort_after_transfer(result: Any) -> None:
    """Abort after the first token. A transfer that is cut off leaves the sender's blocks in use."""
    with suppress(TimeoutError, RuntimeError, ValueError):
        await asyncio.wait_for(anext(result, None), _TRANSFER_TIMEOUT_S)
    if not result.finished:
        _abort(result)


async def _load_images(items: Sequence[MediaItem]) -> dict[str, Any]:
    images = [await asyncio.to_thread(decode_image, item) for item in items]
    return {"multi_modal_data": {"image": images}}
