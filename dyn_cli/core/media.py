"""Images, audio and video in a prompt.

The chat template writes a *placeholder* for each item. The engine *expands* that placeholder into
as many tokens as the item needs, which only the model's own processor knows.
"""

import io
import wave
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.model_tasks import AUDIO_SAMPLE_RATE

MediaKind = Literal["image", "audio", "video"]


class MediaItem(Struct, frozen=True, kw_only=True):
    """One image, recording or video of a request."""

    kind: MediaKind
    """What the item is."""
    data: bytes
    """The file as the client sent it. Audio is always a mono 16-bit WAV file."""
    digest: str
    """The SHA-256 of `data` in hexadecimal, which identifies the item in prefix caches."""
    param: str = ""
    """The item's place in the client's request, which an error about it must name."""
    max_pixels: int = 2**26
    """The size above which an image must be rejected instead of decoded."""


class MediaPlaceholder(Struct, frozen=True):
    """What a model's prompts have in place of one item of some kind."""

    text: str
    """The text that the chat template writes."""
    token_ids: tuple[int, ...]
    """The special tokens in that text, which the engine expands."""


class MediaExpansion(Struct, frozen=True):
    """The tokens that an engine puts in place of one item's placeholder."""

    token_ids: list[int]
    """All of the tokens, with any markers around the item."""
    start: int
    """The index in `token_ids` of the first token that the engine's cache ties to the item."""
    length: int
    """The number of tokens that the engine's cache ties to the item."""


class MediaSpan(Struct, frozen=True):
    """The tokens that one item takes up in an expanded prompt."""

    digest: str
    """The item's `MediaItem.digest`."""
    start: int
    """The position of the item's first token."""
    length: int
    """The number of the item's tokens."""

    @property
    def end(self) -> int:
        """The position after the item's last token."""
        return self.start + self.length


def find_placeholders(token_ids: Sequence[int], placeholder: MediaPlaceholder) -> Iterator[int]:
    """Yield the position of each occurrence of a placeholder."""
    wanted, position = placeholder.token_ids, 0
    while True:
        try:
            position = token_ids.index(wanted[0], position)
        except ValueError:
            return
        if tuple(token_ids[position : position + len(wanted)]) == wanted:
            yield position
            position += len(wanted)
        else:
            position += 1


def expand_prompt(
    token_ids: Sequence[int],
    placeholders: Mapping[MediaKind, MediaPlaceholder],
    items: Sequence[MediaItem],
    expansions: Sequence[MediaExpansion],
) -> tuple[list[int], list[MediaSpan]]:
    """Replace each item's placeholder, and return the prompt and the items' spans in it.

    The items of each kind take that kind's placeholders in order.
    """
    unused = {kind: find_placeholders(token_ids, each) for kind, each in placeholders.items()}
    positions = [next(unused[item.kind]) for item in items]
    expanded: list[int] = []
    spans, num_copied = [], 0
    for position, item, expansion in sorted(
        zip(positions, items, expansions, strict=True), key=lambda entry: entry[0]
    ):
        expanded += token_ids[num_copied:position]
        spans.append(MediaSpan(item.digest, len(expanded) + expansion.start, expansion.length))
        expanded += expansion.token_ids
        num_copied = position + len(placeholders[item.kind].token_ids)
    expanded += token_ids[num_copied:]
    return expanded, spans


class MediaAccess(Struct, frozen=True):
    """Where a model's requests may load media from, beside public addresses."""

    domains: tuple[str, ...] = ()
    """The value of `--allowed-media-domains`."""
    directory: str | None = None
    """The value of `--allowed-local-media-path`."""


def build_item_error(kind: str, param: str, problem: str) -> InvalidRequest:
    """Return the error for the item at `param`. `problem` continues a sentence about the item."""
    # Claude Code removes the image and carries on if it finds "Could not process image".
    return InvalidRequest(f"Could not process {kind}: {param} {problem}.", param)


def encode_wav(samples: bytes) -> bytes:
    """Return a WAV file of mono 16-bit samples at `AUDIO_SAMPLE_RATE`."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, AUDIO_SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes(samples)
    return file.getvalue()
