"""Records the default model's requests for `dyn replay`, without any of their text."""

import asyncio
import logging
import os
import statistics
import time
from collections import deque
from pathlib import Path

import msgspec

from dyn_cli.core.blocks import CacheIdentity
from dyn_cli.core.tasks import run_in_thread
from dyn_cli.core.trace import TRACE_BLOCK_SIZE, MeasuredRates, get_rates_path
from dyn_cli.frontend.serving.generation import Generation
from dyn_cli.frontend.serving.service import GenerationService

log = logging.getLogger(__name__)

_WRITE_INTERVAL_S = 1
_MAX_UNWRITTEN_LINES = 100_000
_MIN_TIMED_TOKENS = 8
_HASH_ID_BYTES = 6  # Any JSON reader holds 48 bits exactly.


class TraceRecorder:
    """Appends one line for each sequence that produced output. All frontends share the file."""

    def __init__(self, path: Path, salt: str) -> None:
        """Without `salt`, which is never written, no one can test a guess against the hashes."""
        self._path = path
        self._salt = salt
        self._lines: deque[bytes] = deque(maxlen=_MAX_UNWRITTEN_LINES)
        self._token_gaps_s: deque[float] = deque(maxlen=1000)
        self._has_warned = False

    def record(self, generation: Generation) -> None:
        context = generation.context
        if context.first_output_at is None or context.finished_at is None:
            return
        timestamp = round(1000 * (time.time() - (context.finished_at - context.arrived_at)))
        for sequence in generation.sequences:
            request, num_outputs = sequence.request, len(sequence.emitted.token_ids)
            salt = f"{self._salt} {request.cache_salt}"
            identity = CacheIdentity(salt, request.adapter, sequence.media_spans)
            hashes = identity.hash_prompt(sequence.prompt_ids, TRACE_BLOCK_SIZE)
            line = {
                "timestamp": timestamp,
                "input_length": len(sequence.prompt_ids),
                "output_length": num_outputs,
                "hash_ids": [int.from_bytes(each[:_HASH_ID_BYTES]) for each in hashes],
            }
            self._lines.append(msgspec.json.encode(line) + b"\n")
            if generation.num_choices == 1 and num_outputs >= _MIN_TIMED_TOKENS:
                decoding_s = context.finished_at - context.first_output_at
                self._token_gaps_s.append(decoding_s / (num_outputs - 1))

    async def write_forever(self, service: GenerationService) -> None:
        try:
            while True:
                await asyncio.sleep(_WRITE_INTERVAL_S)
                if self._lines:
                    await run_in_thread(self._write, self._take_lines(), self._measure(service))
        finally:
            if self._lines:
                self._write(self._take_lines(), self._measure(service))

    def _take_lines(self) -> bytes:
        data = b"".join(self._lines)
        self._lines.clear()
        return data

    def _measure(self, service: GenerationService) -> MeasuredRates | None:
        models = service.registry.models
        worker = next((w for model in models[:1] for w in model.roster.usable), None)
        if not (worker and worker.engine):
            return None
        engine, capacity = worker.engine, service.demand_meters[models[0]].capacity
        # The fastest responses had no other request's prefill in their steps.
        gaps_s = sorted(self._token_gaps_s)[: 1 + len(self._token_gaps_s) // 10]
        return MeasuredRates(
            prefill_tokens_per_s=round(capacity.prefill_tokens_per_s / engine.dp_size) or None,
            step_ms=round(1000 * statistics.median(gaps_s), 2) if gaps_s else None,
            cache_tokens=engine.blocks_per_rank * engine.block_size or None,
            max_num_seqs=engine.max_running,
            dp_size=engine.dp_size,
            startup_s=round(worker.startup_s, 1) or None,
        )

    def _write(self, lines: bytes, rates: MeasuredRates | None) -> None:
        try:
            with self._path.open("ab", buffering=0) as file:
                file.write(lines)
            if rates:
                temporary = self._path.with_name(f".{self._path.name}.{os.getpid()}")
                temporary.write_bytes(msgspec.json.encode(rates))
                temporary.replace(get_rates_path(self._path))
        except OSError as error:
            if not self._has_warned:
                log.warning("Requests are missing from the trace %s: %s.", self._path, error)
            self._has_warned = True
