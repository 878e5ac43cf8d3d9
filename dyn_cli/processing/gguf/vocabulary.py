"""The vocabulary in a GGUF file's metadata, and the tokens with which the model ends a turn."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import msgspec

_PREFIX = "tokenizer.ggml."
# A file names at most three end tokens, and many name only one. llama.cpp knows the rest by text.
_END_OF_TURN_TEXTS = frozenset(
    [
        *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
        *("<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>"),
    ]
)


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class GgufVocabulary(msgspec.Struct, kw_only=True):
    """The keys under `tokenizer.ggml`."""

    model: str
    """The algorithm: `gpt2` is byte-level BPE, and `llama` is SentencePiece's BPE."""
    pre: str = "default"
    """The name of the rules by which a byte-level tokenizer splits text into words."""
    tokens: list[str]
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool | None = None

    def get_text(self, token_id: int | None) -> str | None:
        """Return a token's entry, or None if the id is unset or outside the vocabulary."""
        is_valid = token_id is not None and 0 <= token_id < len(self.tokens)
        return self.tokens[token_id or 0] if is_valid else None

    def list_added_tokens(self) -> dict[int, TokenType]:
        """Return the tokens that are matched whole in a text, before the rest is split."""
        kinds = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        types = zip(range(len(self.tokens)), self.token_type, strict=False)
        return {token_id: TokenType(kind) for token_id, kind in types if kind in kinds}

    def list_end_token_ids(self) -> list[int]:
        added = {self.tokens[token_id]: token_id for token_id in self.list_added_tokens()}
        declared = (self.eos_token_id, self.eot_token_id, self.eom_token_id)
        ids = [n for n in declared if n is not None and self.get_text(n) is not None]
        ids += [token_id for text, token_id in added.items() if text in _END_OF_TURN_TEXTS]
        if "<|return|>" in added and "<|call|>" in added:  # gpt-oss goes on after `<|end|>`
            ids = [token_id for token_id in ids if token_id != added.get("<|end|>")]
        return list(dict.fromkeys(ids))


def read_vocabulary(metadata: Mapping[str, Any]) -> GgufVocabulary:
    """Return a file's vocabulary, or raise `msgspec.ValidationError`."""
    fields = {k.removeprefix(_PREFIX): v for k, v in metadata.items() if k.startswith(_PREFIX)}
    return msgspec.convert(fields, GgufVocabulary)
