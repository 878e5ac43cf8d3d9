"""Reads the media of a prompt from the KV cache events of vLLM and SGLang."""

from collections.abc import Sequence
from typing import Any

from dyn_cli.core.media import MediaSpan

EventTokens = Sequence[int | tuple[int, int]]
"""With EAGLE, SGLang keys its cache by pairs: each token with the one after it."""

_MAX_TOKEN_ID = 2**32 - 1


def read_vllm_digest(identifier: str) -> str:
    """Return the `MediaItem.digest` in vLLM's identifier of an item."""
    return identifier.removeprefix("uuid:")


def read_vllm_media(extra_keys: Sequence[list[Any] | None], num_tokens: int) -> list[MediaSpan]:
    """Return a span for each item in each page. vLLM does not say where an item ends."""
    page_size = num_tokens // len(extra_keys)
    return [
        MediaSpan(read_vllm_digest(key[0]), page * page_size, page_size)
        for page, keys in enumerate(extra_keys)
        for key in keys or ()
        if isinstance(key, list)
    ]


def build_sglang_label(digest: str, token_id: int) -> str:
    """Return an item's routing label, from which `read_sglang_tokens` restores its tokens."""
    return f"{token_id}:{digest}"


def read_sglang_tokens(
    keys: EventTokens, spans_by_page: Sequence[Sequence[tuple[int, int, str]]] | None
) -> tuple[list[int], list[MediaSpan]]:
    """Return an event's token ids and media. SGLang has a 62-bit hash for each token of an item."""
    token_ids = [key if isinstance(key, int) else key[0] for key in keys]
    media = []
    for page, spans in enumerate(spans_by_page or ()):
        page_start = page * len(token_ids) // len(spans_by_page or ())
        for start, length, label in spans:
            token_id, _, digest = label.partition(":")
            span = MediaSpan(digest, page_start + start, length)
            token_ids[span.start : span.end] = [int(token_id)] * length
            media.append(span)
    if max(token_ids, default=0) > _MAX_TOKEN_ID:  # An item without a label matches no prompt.
        token_ids = [token_id & _MAX_TOKEN_ID for token_id in token_ids]
    return token_ids, media
