"""Turns images into the embeddings that replace a prompt's image tokens."""

import argparse
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from dyn_cli.backends.batching.scheduler import TokenChunk
from dyn_cli.backends.common.media import build_media_error, decode_image
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.media import MediaExpansion, MediaItem
from dyn_cli.core.model_card import ModelCard

VISION_MODEL_TYPES = ("idefics3", "smolvlm", "llava")
"""Others need more than new embeddings, such as Qwen-VL's positions or Gemma 3's attention mask."""

_RECENT_IMAGES = 8


class ProcessedImage(NamedTuple):
    """An image as the model's processor returns it."""

    expansion: MediaExpansion
    inputs: dict[str, Tensor]
    """The arguments of the vision tower."""


class ImageEncoder:
    """The model's processor and vision tower. Only `process` may be called off the torch thread."""

    def __init__(self, model: Any, card: ModelCard, args: argparse.Namespace) -> None:
        self.model = model
        self._placeholder = card.media["image"].text
        self._processor = transformers.AutoProcessor.from_pretrained(
            args.model, trust_remote_code=args.trust_remote_code
        )
        self._options = args.mm_processor_kwargs
        unknown = self._options.keys() - self._processor.image_processor.to_dict().keys()
        if unknown:
            raise ConfigError(f"--mm-processor-kwargs: the image processor has no {min(unknown)}.")
        self._lock = threading.Lock()
        self._recent: OrderedDict[str, ProcessedImage] = OrderedDict()

    def process(self, item: MediaItem) -> ProcessedImage:
        """Decode and resize an image, or return it from among the last few."""
        with self._lock:
            if item.digest not in self._recent:
                self._recent[item.digest] = self._process(item)
                if len(self._recent) > _RECENT_IMAGES:
                    self._recent.popitem(last=False)
            return self._recent[item.digest]

    def _process(self, item: MediaItem) -> ProcessedImage:
        try:
            inputs = self._processor(
                text=self._placeholder,
                images=[decode_image(item)],
                add_special_tokens=False,
                return_tensors="pt",
                **self._options,
            )
        except ValueError as error:
            raise build_media_error(item, f"does not suit this model: {error}") from error
        token_ids = inputs["input_ids"][0].tolist()
        pixels = {name: value for name, value in inputs.items() if name.startswith("pixel_")}
        return ProcessedImage(MediaExpansion(token_ids, 0, len(token_ids)), pixels)

    def write_embeddings(
        self, rows: Tensor, chunk: TokenChunk, images: Sequence["PendingImage"]
    ) -> None:
        """Overwrite the embeddings of a chunk's image tokens. Cached images are never encoded."""
        for span, image in zip(chunk.seq.media, images, strict=True):
            if span.start < chunk.end and chunk.start < span.end:
                token_ids = torch.tensor(image.processed.expansion.token_ids, device=rows.device)
                is_image_token = token_ids == self.model.config.image_token_id
                indices = is_image_token.nonzero()[:, 0] + span.start - chunk.start
                in_chunk = (indices >= 0) & (indices < len(rows))
                if image.embeddings is None:
                    image.embeddings = self._encode(image.processed)
                rows[indices[in_chunk]] = image.embeddings[in_chunk].to(rows.dtype)

    def _encode(self, image: ProcessedImage) -> Tensor:
        inputs = {name: value.to(self.model.device) for name, value in image.inputs.items()}
        features = self.model.model.get_image_features(**inputs).pooler_output
        return torch.cat([each.reshape(-1, each.shape[-1]) for each in features])


class PendingImage:
    """One image of a running sequence. Its embeddings may be needed by several chunks."""

    def __init__(self, processed: ProcessedImage) -> None:
        self.processed = processed
        self.embeddings: Tensor | None = None
