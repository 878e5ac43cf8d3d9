"""The running SGLang engine."""

import asyncio
import os
import signal
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import partial
from http import HTTPStatus
from typing import Any

import sglang
from msgspec.structs import replace
from sglang.srt.disaggregation.kv_events import ZmqEventPublisher

from dyn_cli.backends.common.zmq_events import KvEventSubscriber
from dyn_cli.backends.sglang import BACKEND
from dyn_cli.backends.sglang.sampling import generate_arguments, logprobs
from dyn_cli.core.engine import EngineInfo, PublishEvents, RankLoad
from dyn_cli.core.errors import (
    EngineDied,
    EngineError,
    InvalidRequest,
    LaunchError,
    RequestError,
    ServiceUnavailable,
)
from dyn_cli.core.kv_offload import TierStats
from dyn_cli.core.request import EngineOutput, Request, Sampling, Speculation
from dyn_cli.core.tasks import wait_all, wait_first
from dyn_cli.kvcache.events.translation import HashTranslator, add_unplaced_counts

_LOAD_INTERVAL_S = 0.1
_WARM_UP_TOKENS = 4
_ABORTS: dict[object, type[RequestError]] = {
    HTTPStatus.BAD_REQUEST: InvalidRequest,
    HTTPStatus.TOO_MANY_REQUESTS: ServiceUnavailable,
    HTTPStatus.SERVICE_UNAVAILABLE: ServiceUnavailable,
}


class SglangEngine:
    def __init__(
        self, engine: Any, adapters: tuple[str, ...], events_endpoint: str, replay_endpoint: str
    ) -> None:
        self._engine = engine
        self._manager = manager = engine.tokenizer_manager
        self._endpoints = events_endpoint, replay_endpoint
        self._child_died = asyncio.Event()
        settings = engine.server_args.resolved_dict()
        self.has_reporters = bool(settings["hicache_storage_backend"])
        """The host tier is SGLang's own, so only a disk tier reports to the worker."""
        self._skips_warm_up = settings["skip_server_warmup"]
        self._priority_sign = None
        if settings["enable_priority_scheduling"]:
            self._priority_sign = 1 if settings["schedule_low_priority_values_first"] else -1
        ranks = settings["dp_size"] * settings.get("attn_dp_size", 1)
        page_size = settings["page_size"] * settings.get("dcp_size", 1)
        self._translators = [HashTranslator(page_size) for _ in range(ranks)]
        self._loads = [RankLoad()] * ranks
        self._tokens_from_host = [0] * ranks
        block_size = self._translators[0].block_size
        capacity = engine._scheduler_init_result.scheduler_infos[0]["max_total_num_tokens"]
        has_max_req_len = hasattr(manager, "max_req_len")  # since 1.0
        max_req_len = (
            manager.max_req_len if has_max_req_len else min(manager.context_len, capacity) - 2
        )
        # It takes a request that would fill the whole cache, and then never finds room to start it.
        longest = min(max_req_len, capacity - 2 * page_size - 1)
        refused = [] if self._priority_sign else ["priority"]
        refused += ["min_p"] if settings["speculative_algorithm"] else []
        refusals = {name: BACKEND.features.notes[name] for name in refused}
        if sglang.__version__.startswith("0.5.") and not settings["enable_deterministic_inference"]:
            refusals["seed"] = BACKEND.features.notes["seed"]  # it would take one and ignore it
        if (grammars := settings["grammar_backend"]) == "none" or settings["skip_tokenizer_init"]:
            refusals["structured_outputs"] = "It runs without a grammar backend or a tokenizer."
        self.info = EngineInfo(
            backend="sglang",
            version=sglang.__version__,
            dp_size=ranks,
            block_size=block_size,
            blocks_per_rank=capacity // block_size,
            prefix_caching=not settings["disable_radix_cache"],
            context_length=longest - manager.num_reserved_tokens,
            max_prompt_tokens=manager.max_req_input_len - (0 if has_max_req_len else 1),
            vocab_size=manager.model_config.vocab_size,
            adapters=adapters,
            refusals=refusals,
            reports_speculation=bool(settings["speculative_algorithm"]),
            grammar_backends=() if "structured_outputs" in refusals else (grammars,),
            max_json_whitespace=(
                0
                if settings["constrained_json_disable_any_whitespace"]
                else settings.get("constrained_json_max_whitespace_cnt")
            ),
        )

    async def warm_up(self) -> None:
        """Run a request on each rank, as SGLang's own server does, to compile lazy kernels."""
        # SGLang takes signals over when it first meets the loop, so that must come before dyn.
        self._manager.auto_create_handle_loop()
        asyncio.get_running_loop().add_signal_handler(signal.SIGQUIT, self._child_died.set)
        if not self._skips_warm_up:
            requests = wait_all(*map(self._warm_up_rank, range(self.info.dp_size)))
            await wait_first(requests, self._watch_children())
        await self._manager.freeze_gc()

    async def _warm_up_rank(self, dp_rank: int) -> None:
        # It is shorter than a block, so it leaves nothing that the router or a KV tier would keep.
        sampling = Sampling(max_tokens=_WARM_UP_TOKENS, temperature=0, ignore_eos=True)
        prompt = list(range(10, 10 + _WARM_UP_TOKENS))
        request = Request(
            id="warm-up", token_ids=prompt, sampling=sampling, dp_rank=dp_rank, cache_salt="warm-up"
        )
        try:
            async for _ in self.generate(request):
                pass
        except RequestError as error:
            raise LaunchError(f"SGLang's warm-up request failed: {error}") from error

    async def generate(self, request: Request) -> AsyncGenerator[EngineOutput, None]:
        arguments, sampling = generate_arguments(request, self._priority_sign), request.sampling
        try:
            # Closing the stream aborts the request.
            async with aclosing(await self._engine.async_generate(**arguments)) as chunks:
                is_first = True
                async for chunk in chunks:
                    if is_first and (found := chunk["meta_info"].get("cached_tokens_details")):
                        loaded = (found.get("host") or 0) + (found.get("storage") or 0)
                        self._tokens_from_host[request.dp_rank] += loaded
                    yield _output(sampling, chunk["output_ids"], chunk["meta_info"])
                    if is_first:  # every chunk repeats what concerns the prompt
                        is_first, sampling = False, replace(sampling, prompt_logprobs=None)
        except ValueError as error:
            raise InvalidRequest(f"SGLang refuses this request: {error}") from error

    async def run(self, publish: PublishEvents) -> None:
        ranks = [self._follower(n).run(partial(publish, n)) for n in range(self.info.dp_size)]
        await wait_all(self._watch_children(), self._watch_load(), *ranks)

    def load(self) -> list[RankLoad]:
        return add_unplaced_counts(self._loads, self._translators)

    def metrics(self) -> list[Any]:
        """With --enable-metrics, each of its processes writes them to a folder."""
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return []
        from prometheus_client.multiprocess import MultiProcessCollector

        return list(MultiProcessCollector(None).collect())  # type: ignore[no-untyped-call]

    def close(self) -> None:
        self._engine.shutdown()

    def _follower(self, dp_rank: int) -> KvEventSubscriber:
        events, replay = (
            ZmqEventPublisher.offset_endpoint_port(e, dp_rank) for e in self._endpoints
        )
        return KvEventSubscriber(events, replay, self._translators[dp_rank])

    async def _watch_children(self) -> None:
        await self._child_died.wait()
        raise EngineDied("one of SGLang's processes died")

    async def _watch_load(self) -> None:
        while True:
            for rank in await self._manager.get_loads():
                loaded = self._tokens_from_host[rank.dp_rank] // self.info.block_size
                self._loads[rank.dp_rank] = RankLoad(
                    rank.num_running_reqs,
                    rank.num_waiting_reqs,
                    tiers={"host": TierStats(loaded_blocks=loaded)} if loaded else {},
                )
            await asyncio.sleep(_LOAD_INTERVAL_S)


def _output(sampling: Sampling, token_ids: list[int], meta: Mapping[str, Any]) -> EngineOutput:
    finish = meta.get("finish_reason") or {}
    if finish.get("type") == "abort":
        kind = _ABORTS.get(finish.get("status_code"), EngineError)
        raise kind(f"SGLang ended the request: {finish.get('message')}")
    speculation = None
    if drafts := meta.get("spec_verify_ct"):
        counts = meta["spec_num_proposed_drafts"], meta["spec_num_correct_drafts"]
        speculation = Speculation(drafts, *counts)
    return EngineOutput(
        list(token_ids),
        finish.get("type"),
        meta.get("cached_tokens") or 0,
        None if sampling.logprobs is None else logprobs(meta, "output"),
        None if sampling.prompt_logprobs is None else logprobs(meta, "input"),
        speculation,
    )
