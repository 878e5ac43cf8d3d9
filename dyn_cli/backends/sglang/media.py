"""Hands images, audio and video to SGLang, whose own processor expands their placeholders."""

import asyncio
import inspect
import sys
from collections.abc import Sequence
from typing import Any, get_args

from sglang.srt.managers.io_struct import GenerateReqInput

from dyn_cli.backends.common.event_media import build_sglang_label
from dyn_cli.backends.common.media import build_media_error, decode_image
from dyn_cli.core.media import MediaExpansion, MediaItem, MediaKind

_LABEL_ORDER: tuple[MediaKind, ...] = ("image", "video", "audio")


class MediaConverter:
    """Builds the media arguments of requests, for one running engine."""

    def __init__(self, engine: Any) -> None:
        self._processor = engine.tokenizer_manager.mm_processor
        self._limits = engine.server_args.resolved_dict().get("limit_mm_data_per_request") or {}
        self.has_labels = "mm_routing_labels" in inspect.signature(engine.async_generate).parameters
        """Whether cache events can name an item, which they cannot before SGLang 1.0."""

    def read_limits(self) -> dict[MediaKind, int]:
        kinds = get_args(MediaKind) if self._processor else ()
        return {kind: self._limits.get(kind, sys.maxsize) for kind in kinds}

    async def expand(self, item: MediaItem, placeholder: list[int]) -> MediaExpansion:
        request = GenerateReqInput(input_ids=placeholder, **await self._load([item]))
        try:
            processed = await self._processor.process_mm_data_async(
                image_data=request.image_data,
                audio_data=request.audio_data,
                input_text=placeholder,
                request_obj=request,
            )
        except (ValueError, RuntimeError, OSError) as error:
            problem = f"was rejected by SGLang: {str(error.__cause__ or error)[:300].rstrip('.')}"
            raise build_media_error(item, problem) from error
        ranges = [each for part in processed.mm_items for each in part.offsets]
        start, last = ranges[0][0], ranges[-1][1]
        return MediaExpansion(list(processed.input_ids), start, last + 1 - start)

    async def build_kwargs(self, items: Sequence[MediaItem]) -> dict[str, Any]:
        """Return the media arguments of `Engine.async_generate`."""
        kwargs = await self._load(items)
        if self.has_labels:
            tokens = getattr(self._processor, "mm_tokens", None)
            kwargs["mm_routing_labels"] = [
                build_sglang_label(item.digest, getattr(tokens, f"{item.kind}_token_id", 0) or 0)
                for item in sorted(items, key=lambda item: _LABEL_ORDER.index(item.kind))
            ]
        return kwargs

    async def _load(self, items: Sequence[MediaItem]) -> dict[str, Any]:
        # SGLang never gets a string, which it would open as a URL or a local path.
        kwargs: dict[str, list[Any]] = {}
        for item in items:
            is_image = item.kind == "image"
            data = await asyncio.to_thread(decode_image, item) if is_image else item.data
            kwargs.setdefault(f"{item.kind}_data", []).append(data)
        return kwargs
