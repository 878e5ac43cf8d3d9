"""Token ids as an array of 32-bit integers, which is how a frontend holds a prompt.

A list has an object for each id. Building, hashing, sending and freeing the list of an agent's
60,000 tokens would take longer than the rest of the request, and an array's bytes are just copied.
"""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeAlias

from msgspec import Struct
from msgspec.structs import astuple

from dyn_cli.core.media import MediaItem, MediaSpan
from dyn_cli.core.processing import Prompt

PackedTokens: TypeAlias = "array[int]"


def pack_tokens(token_ids: Iterable[int] | bytes = b"") -> PackedTokens:
    """Return numbers, or an array's bytes, as an array. An array itself is not copied."""
    if isinstance(token_ids, array):
        return token_ids
    if not isinstance(token_ids, list):
        return array("I", token_ids)
    packed = array("I")
    packed.fromlist(token_ids)  # This is faster than passing the list to the constructor.
    return packed


class PromptMedia(Struct, frozen=True):
    """The media of one prompt."""

    items: list[MediaItem]
    unexpanded_ids: list[int]
    """The prompt as the engine gets it, with a placeholder for each item."""
    spans: Sequence[MediaSpan] = ()


class PackedPrompt(Struct, frozen=True):
    """A `Prompt` with packed token ids."""

    token_ids: PackedTokens
    sampling: dict[str, Any] = {}
    stop: tuple[str, ...] = ()
    eos_token_ids: tuple[int, ...] = ()
    reasoning_open: bool | None = None
    media: PromptMedia | None = None
    """If this is set, `token_ids` has the placeholders expanded."""

    @classmethod
    def from_prompt(cls, prompt: Prompt) -> Self:
        token_ids, *rest = astuple(prompt)
        return cls(pack_tokens(token_ids), *rest)
