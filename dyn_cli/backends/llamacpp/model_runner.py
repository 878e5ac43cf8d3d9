"""The llamacpp backend's model runner, which computes each step in one call of `llama_decode`."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from dyn_cli.backends.batching.sampling_runner import SamplingModelRunner
from dyn_cli.backends.batching.scheduler import TokenChunk
from dyn_cli.backends.llamacpp import sampler
from dyn_cli.backends.llamacpp.kv_cache import LlamaKvCache
from dyn_cli.backends.llamacpp.model import LlamaContext, LlamaModel, TokenRun
from dyn_cli.backends.llamacpp.sampler import LogitsRow
from dyn_cli.grammar.libraries import GrammarLibraries


class LlamaModelRunner(SamplingModelRunner[LogitsRow]):
    """Runs the scheduler's chunks in llama.cpp. It owns the model and the context."""

    def __init__(
        self,
        model: LlamaModel,
        context: LlamaContext,
        kv_cache: LlamaKvCache,
        thread: ThreadPoolExecutor,
        grammars: GrammarLibraries,
    ) -> None:
        super().__init__(thread, grammars, sampler)
        self._model = model
        self._context = context
        self._kv_cache = kv_cache

    def compute_logits(self, chunks: Sequence[TokenChunk]) -> Iterable[LogitsRow]:
        self._kv_cache.drop_released_sequences()
        self._kv_cache.regroup_cells()
        logits = self._context.decode([self._prepare_run(chunk) for chunk in chunks])
        for chunk in chunks:
            self._kv_cache.complete_chunk(chunk)
        return logits

    def close(self) -> None:
        super().close()  # first, because a step may still be running
        self._context.close()
        self._model.close()

    def _prepare_run(self, chunk: TokenChunk) -> TokenRun:
        positions = list(chunk.logprob_positions)
        if chunk.needs_sampling:
            positions.append(chunk.end - 1)
        token_ids = chunk.seq.token_ids[chunk.start : chunk.end]
        sequence_id = self._kv_cache.prepare_sequence(chunk.seq)
        return TokenRun(sequence_id, chunk.start, token_ids, positions)
