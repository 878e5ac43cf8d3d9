"""Hands images, audio and video to vLLM's renderer, which expands their placeholders."""

import asyncio
from collections.abc import Sequence
from typing import Any, get_args

from vllm.exceptions import VLLMClientError

from dyn_cli.backends.common.media import build_media_error, decode_audio, decode_image
from dyn_cli.core.media import MediaExpansion, MediaItem, MediaKind
from dyn_cli.core.request import Request


class MediaRenderer:
    """Builds the prompts that have media, for one running `AsyncLLM`."""

    def __init__(self, llm: Any, model_config: Any) -> None:
        self._llm = llm
        self._model_config = model_config

    def read_limits(self) -> dict[MediaKind, int]:
        """Return the most items of each kind that the model and the user's flags allow."""
        processor = self._llm.renderer.mm_processor
        limits = processor.info.allowed_mm_limits if processor else {}
        return {kind: limits[kind] for kind in get_args(MediaKind) if kind in limits}

    async def expand(self, item: MediaItem, placeholder: list[int]) -> MediaExpansion:
        # vLLM's cache would note the item as sent to the engine core, which this prompt never is.
        prompt = await self._render(placeholder, [item], None, skip_mm_cache=True)
        span = prompt["mm_placeholders"][item.kind][0]
        return MediaExpansion(list(prompt["prompt_token_ids"]), span.offset, span.length)

    async def build_prompt(self, request: Request) -> Any:
        return await self._render(request.token_ids, request.media, request.cache_salt)

    async def _render(
        self, token_ids: list[int], items: Sequence[MediaItem], salt: str | None, **options: bool
    ) -> Any:
        data: dict[str, list[Any]] = {}
        digests: dict[str, list[str]] = {}
        for item in items:
            data.setdefault(item.kind, []).append(await asyncio.to_thread(self._decode, item))
            digests.setdefault(item.kind, []).append(item.digest)
        prompt: dict[str, Any] = {"multi_modal_data": data, "multi_modal_uuids": digests}
        if self._model_config.is_encoder_decoder:
            prompt = {
                "encoder_prompt": prompt | {"prompt_token_ids": []},
                "decoder_prompt": {"prompt_token_ids": token_ids},
            }
        else:
            prompt |= {"prompt_token_ids": token_ids} | ({"cache_salt": salt} if salt else {})
        try:
            (rendered,) = await self._llm.renderer.render_cmpl_async([prompt], **options)
        except (ValueError, VLLMClientError) as error:
            problem = f"was rejected by vLLM: {str(error.__cause__ or error)[:300].rstrip('.')}"
            raise build_media_error(items[-1], problem) from error
        return rendered

    def _decode(self, item: MediaItem) -> Any:
        if item.kind != "video":
            return decode_image(item) if item.kind == "image" else decode_audio(item)
        from vllm.multimodal.media import ImageMediaIO, VideoMediaIO

        options = self._model_config.get_multimodal_config().media_io_kwargs.get("video", {})
        try:
            return VideoMediaIO(ImageMediaIO(), **options).load_bytes(item.data)
        except Exception as error:  # Each of vLLM's video decoders has its own errors.
            raise build_media_error(item, f"cannot be decoded: {error}") from error
