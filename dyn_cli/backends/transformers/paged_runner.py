"""Runs a decoder-only model with paged attention, in one forward pass for each step."""

import asyncio
import gc
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from dyn_cli.backends.batching.scheduler import ScheduledSequence, TokenChunk
from dyn_cli.backends.transformers.attention import UnsupportedAttention
from dyn_cli.backends.transformers.batch import InputBatch
from dyn_cli.backends.transformers.kv_cache import PagedKvCache
from dyn_cli.backends.transformers.loading import build_unsupported_error
from dyn_cli.backends.transformers.lora import LoraAdapters
from dyn_cli.backends.transformers.model_runner import TorchModelRunner
from dyn_cli.backends.transformers.vision import ImageEncoder, PendingImage
from dyn_cli.core.media import MediaExpansion, MediaItem
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import Request, Sampling
from dyn_cli.core.revision import build_unloaded_adapter_error
from dyn_cli.grammar.libraries import GrammarLibraries
from dyn_cli.process.tuning import freeze_startup_memory


class PagedModelRunner(TorchModelRunner):
    """Computes all chunks of a step together, over a `PagedKvCache`."""

    def __init__(
        self,
        model: Any,
        card: ModelCard,
        kv_cache: PagedKvCache,
        block_size: int,
        torch_thread: ThreadPoolExecutor,
        grammars: GrammarLibraries,
        image_encoder: ImageEncoder | None,
        load_checkpoint: Callable[[str], Any],
    ) -> None:
        super().__init__(torch_thread, grammars)
        self._model = model
        self._card = card
        self._kv_cache = kv_cache
        self._block_size = block_size
        self._image_encoder = image_encoder
        self._load_checkpoint = load_checkpoint
        self._adapters = LoraAdapters()
        self._images: dict[ScheduledSequence, list[PendingImage]] = {}

    async def expand_media(self, item: MediaItem, placeholder: list[int]) -> MediaExpansion:
        assert self._image_encoder
        return (await asyncio.to_thread(self._image_encoder.process, item)).expansion

    async def load_adapter(self, name: str, path: str) -> None:
        await self._run_on_torch_thread(lambda: self._adapters.load(self._model, name, path))

    async def unload_adapter(self, name: str) -> None:
        await self._run_on_torch_thread(lambda: self._adapters.unload(name))

    async def update_weights(self, path: str) -> None:
        """Load a whole new model, since the layers of the old one may have repacked weights."""

        def replace_model() -> None:
            # The KV cache has left no room for two models on a GPU. A failure ends the worker.
            self._model = None
            if self._image_encoder:
                self._image_encoder.model = None
            gc.unfreeze()
            gc.collect()
            self._model = self._load_checkpoint(path)
            freeze_startup_memory()
            self._adapters.move_to(self._model)
            if self._image_encoder:
                self._image_encoder.model = self._model

        await self._run_on_torch_thread(replace_model)

    async def _run_on_torch_thread(self, function: Callable[[], None]) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, function)

    async def add_sequence(self, seq: ScheduledSequence) -> None:
        if seq.request.adapter and seq.request.adapter not in self._adapters:
            raise build_unloaded_adapter_error()
        images = []
        for item in seq.request.media:
            assert self._image_encoder
            images.append(await asyncio.to_thread(self._image_encoder.process, item))
        if images:
            seq.expand_media(self._card, [image.expansion for image in images])
        await super().add_sequence(seq)
        if images:
            self._images[seq] = list(map(PendingImage, images))

    def remove_sequence(self, seq: ScheduledSequence) -> None:
        super().remove_sequence(seq)
        self._images.pop(seq, None)

    def compute_logits(self, chunks: Sequence[TokenChunk]) -> Tensor:
        batch = InputBatch(chunks, self._kv_cache, self._block_size, self._model.device)
        self._adapters.select(chunks)
        if not self._image_encoder:
            return _run_model(self._model, batch, input_ids=batch.token_ids)
        embeddings = self._model.get_input_embeddings()(batch.token_ids)
        rows_by_chunk = embeddings[0].split([chunk.end - chunk.start for chunk in chunks])
        for chunk, rows in zip(chunks, rows_by_chunk, strict=True):
            self._image_encoder.write_embeddings(rows, chunk, self._images.get(chunk.seq, ()))
        return _run_model(self._model, batch, inputs_embeds=embeddings)


def profile_kv_cache(model: Any) -> PagedKvCache:
    """Run the model on one token, and return a one-slot cache with the shape of each layer's KV.

    Raises `ConfigError` if the run shows that some layer does not use paged attention.
    """
    kv_cache = PagedKvCache(num_slots=1)
    request = Request(id="", token_ids=[0], sampling=Sampling(max_tokens=1))
    seq = ScheduledSequence(request, token_ids=[0], block_ids=[0])
    try:
        batch = InputBatch([TokenChunk(seq, 0, 1)], kv_cache, 1, model.device)
        _run_model(model, batch, input_ids=batch.token_ids)
    except UnsupportedAttention as error:
        raise build_unsupported_error(model.config, str(error)) from error
    if len(kv_cache.layers) != model.config.get_text_config().num_hidden_layers:
        raise build_unsupported_error(model.config, "some of their layers are not attention")
    return kv_cache


@torch.inference_mode()
def _run_model(model: Any, batch: InputBatch, **inputs: Tensor) -> Tensor:
    logits: Tensor = model(
        **inputs,
        position_ids=batch.positions,
        use_cache=False,
        logits_to_keep=batch.logits_indices,
        dyn_batch=batch,
    ).logits
    return logits[0].float()
