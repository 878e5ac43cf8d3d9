"""Runs Whisper. Each sequence has transformers' own KV cache, and a forward pass of its own."""

import argparse
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers
from torch import Tensor

from dyn_cli.backends.batching.scheduler import ScheduledSequence, TokenChunk
from dyn_cli.backends.common.media import decode_audio
from dyn_cli.backends.transformers.model_runner import TorchModelRunner
from dyn_cli.grammar.libraries import GrammarLibraries


class WhisperModelRunner(TorchModelRunner):
    """Encodes each sequence's recording at its first step, and then runs only the decoder."""

    def __init__(
        self,
        model: Any,
        args: argparse.Namespace,
        torch_thread: ThreadPoolExecutor,
        grammars: GrammarLibraries,
    ) -> None:
        super().__init__(torch_thread, grammars)
        self._model = model
        self._extract_features = transformers.AutoFeatureExtractor.from_pretrained(args.model)
        self._states: dict[ScheduledSequence, dict[str, Any]] = {}

    def remove_sequence(self, seq: ScheduledSequence) -> None:
        super().remove_sequence(seq)
        self._states.pop(seq, None)

    def compute_logits(self, chunks: Sequence[TokenChunk]) -> Tensor:
        return torch.cat([self._compute_chunk(chunk) for chunk in chunks])

    def _compute_chunk(self, chunk: TokenChunk) -> Tensor:
        seq, model = chunk.seq, self._model
        if chunk.start == 0:
            samples, rate = decode_audio(seq.request.media[0])
            features = self._extract_features(samples, sampling_rate=rate, return_tensors="pt")
            encoded = model.get_encoder()(features.input_features.to(model.device, model.dtype))
            self._states[seq] = {"encoder_outputs": encoded}
        token_ids = torch.tensor([seq.token_ids[chunk.start : chunk.end]], device=model.device)
        output = model(decoder_input_ids=token_ids, use_cache=True, **self._states[seq])
        self._states[seq]["past_key_values"] = output.past_key_values
        logits: Tensor = output.logits[0].float()
        logits[:, model.generation_config.suppress_tokens or []] = -torch.inf
        return logits[-1:] if chunk.needs_sampling else logits[:0]
