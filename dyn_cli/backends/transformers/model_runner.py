"""The base of the transformers backend's model runners."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from dyn_cli.backends.batching.engine import ChunkResult
from dyn_cli.backends.batching.sampling_runner import SamplingModelRunner
from dyn_cli.backends.batching.scheduler import TokenChunk
from dyn_cli.backends.transformers import sampler
from dyn_cli.grammar.libraries import GrammarLibraries


class TorchModelRunner(SamplingModelRunner[Tensor]):
    """A `ModelRunner` that computes and samples with torch, without recording gradients."""

    def __init__(self, torch_thread: ThreadPoolExecutor, grammars: GrammarLibraries) -> None:
        super().__init__(torch_thread, grammars, sampler)

    @torch.inference_mode()
    def _compute_step(self, chunks: Sequence[TokenChunk]) -> list[ChunkResult]:
        return super()._compute_step(chunks)
