"""Steps every rank's batch on a thread, where the real engine has processes."""

import json
import os
import threading
import time
from collections import deque
from itertools import count
from pathlib import Path

from tensorrt_llm._stand_in.cache import Cache
from tensorrt_llm._stand_in.guide import Guide
from tensorrt_llm._stand_in.sequence import Sequence
from tensorrt_llm.executor.result import GenerationResult
from tensorrt_llm.executor.utils import EngineDeadError, RequestError

_STEP_S = 0.002
_CACHE_TOKENS = 65536


class Executor:
    def __init__(self, args, model, max_seq_len):
        self._args = args
        self._model = model
        config = args.kv_cache_config
        self.gpu_blocks = (config.max_tokens or _CACHE_TOKENS) // config.tokens_per_block
        self._max_seq_len = min(max_seq_len, self.gpu_blocks * config.tokens_per_block)
        # Both queues drop their oldest entries when nobody reads them.
        self.events = deque(maxlen=config.event_buffer_max_size)
        self.stats = deque(maxlen=1000 if args.enable_iter_perf_stats else 0)
        self.has_served = False
        windows = set(config.max_attention_window or [self._max_seq_len])
        ranks = range(args.tensor_parallel_size) if args.enable_attention_dp else [None]
        self._caches = [Cache(config, self.gpu_blocks, windows, n, self.events) for n in ranks]
        self._connection = None
        if args.kv_connector_config:
            from tensorrt_llm._stand_in.connection import Connection  # torch is slow to import

            self._connection = Connection(args, 2 * self.gpu_blocks)
        self._running = [[] for _ in ranks]
        self._waiting = []
        self._streaming = set()
        self._cancelled = set()
        self._ids = count(1)
        self._lock = threading.Lock()
        self._stopped = self._dead = False
        self._crash_file = os.environ.get("TRTLLM_STAND_IN_CRASH_FILE")
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def submit(self, prompt, params, streaming, scheduling, salt, priority, disaggregated):
        result = GenerationResult(next(self._ids), prompt, self._cancel)
        # The requested rank is only a hint, unless `attention_dp_relax` is off.
        is_pinned = scheduling and not scheduling.attention_dp_relax
        dp_rank = scheduling.attention_dp_rank if is_pinned else None
        if dp_rank is None:
            dp_rank = result.request_id % len(self._caches)
        with self._lock:
            if self._dead:
                raise EngineDeadError("the executor has died")
            if self._stopped:
                raise RuntimeError("LLM is shutting down")
            self.has_served = True
            if problem := self._problem(prompt, params, dp_rank, salt):
                result._deliver(RequestError(problem))  # only iterating shows it
                return result
            limit = min(params.max_tokens, self._max_seq_len - len(prompt))
            sequence = Sequence(self._model, result, prompt, params, limit, salt, priority, dp_rank)
            sequence.disaggregated = disaggregated
            sequence.guide = params.guided_decoding and Guide(self._args, params)
            self._waiting.append(sequence)
            if streaming:
                self._streaming.add(result.request_id)
        return result

    def is_alive(self):
        return self._thread.is_alive() and not self._dead

    def shutdown(self):
        self._stopped = True
        self._thread.join()

    def _problem(self, prompt, params, dp_rank, salt):
        bias, vocab_size = params.embedding_bias, self._model.vocab_size
        problems = {
            "the prompt leaves no room for any output": len(prompt) >= self._max_seq_len,
            "a token id is out of range": not 0 <= min(prompt) <= max(prompt) < vocab_size,
            "embedding_bias must have one value for each token": bias is not None
            and bias.shape != (vocab_size,),
            "there is no such attention-DP rank": not 0 <= dp_rank < len(self._caches),
            "cache_salt is longer than 256 bytes": len((salt or "").encode()) > 256,
        }
        return next((text for text, applies in problems.items() if applies), None)

    def _cancel(self, request_id):
        if self._dead:
            raise EngineDeadError("the executor has died")
        self._cancelled.add(request_id)

    def _run(self):
        while not (self._stopped or self._dead):
            time.sleep(_STEP_S)
            with self._lock:
                if self._crash_file and Path(self._crash_file).exists():
                    self._dead = True
                    for sequence in (*self._waiting, *(s for b in self._running for s in b)):
                        sequence.result._deliver(EngineDeadError("the executor has died"))
                elif self._waiting or any(self._running):  # an idle engine reports nothing
                    self._step()

    def _step(self):
        self._admit()
        rows = [self._step_rank(dp_rank) for dp_rank in range(len(self._caches))]
        for dp_rank, row in enumerate(rows):
            row["specDecodingStats"] = rows[0]["specDecodingStats"]
            row["inflightBatchingStats"] |= {
                "numQueuedContextRequests": 0 if dp_rank else len(self._waiting),
                "numQueuedGenRequests": 0,
                "numPausedRequests": 0,
            }
            self.stats.append(json.dumps(row | {"attentionDpRank": dp_rank}))

    def _admit(self):
        if self._args.scheduler_config.waiting_queue_policy == "priority":
            self._waiting.sort(key=lambda sequence: -sequence.priority)
        for sequence in list(self._waiting):
            batch = self._running[sequence.dp_rank]
            if sequence.result.request_id in self._cancelled:
                self._waiting.remove(sequence)
                sequence.unsent.finish_reason = "cancelled"
                sequence.send()
            elif len(batch) < self._args.max_batch_size:
                self._waiting.remove(sequence)
                batch.append(sequence)

    def _step_rank(self, dp_rank):
        cache, batch = self._caches[dp_rank], self._running[dp_rank]
        speculation = self._args.speculative_config
        draft_length = speculation.max_draft_len if speculation else 0
        size = self._args.kv_cache_config.tokens_per_block
        prefills, accepted = 0, []
        for sequence in list(batch):
            prompt, response = sequence.prompt, sequence.unsent
            if sequence.result.request_id in self._cancelled:
                response.finish_reason = "cancelled"
            elif sequence.output_ids:
                if self._connection:
                    self._connection.decode(sequence)
                accepted.append(sequence.decode(draft_length))
            elif self._connection and not self._connection.has_room(sequence):
                continue
            else:
                prefills += 1
                cached = cache.match(prompt, sequence.salt)
                if self._connection:
                    cached = self._connection.prefill(sequence, cached)
                sequence.prefill(cached)
                cache.store(prompt[: (len(prompt) - 1) // size * size], sequence.salt)
            if response.finish_reason:
                batch.remove(sequence)
                if self._connection:
                    self._connection.finish(sequence)
                cache.store((prompt + sequence.output_ids)[:-1], sequence.salt)
            if response.finish_reason or self._is_due(sequence):
                sequence.send()
        drafts = {
            "numRequestsWithDraftTokens": len(accepted),
            "numDraftTokens": len(accepted) * draft_length,
            "numAcceptedTokens": sum(accepted),
        }
        return {
            "inflightBatchingStats": {
                "numContextRequests": prefills,
                "numGenRequests": len(accepted),
            },
            "specDecodingStats": drafts if speculation else None,
        }

    def _is_due(self, sequence):
        return sequence.result.request_id in self._streaming and (
            len(sequence.output_ids) == 1
            or len(sequence.unsent.token_ids) >= self._args.stream_interval
        )
