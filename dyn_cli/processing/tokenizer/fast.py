"""Uses the fastokens library in place of tokenizers 0.x, if the two agree for a model."""

import logging
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import msgspec

log = logging.getLogger(__name__)

Encoder = Callable[[str, bool], list[int]]
"""A function from a text, and whether to add special tokens, to token ids."""

# Texts on which tokenizers tend to differ: contractions, digits, whitespace, scripts and long runs.
_TEST_TEXTS = [
    "",
    "The quick brown fox's friends aren't here; THEY'LL be   1234567.89  km away, I'd say.",
    "def f(x):\n\tif x:\r\n        return {'a': [1, 2]}  \n\n\n   # done   ",
    " \u00a0\u2003\u2028\u3000\x0b\x0c\x1c\x85\u180e\u200b\ufeff\x00\x7f a",
    "雪が降る。한국어 Ünïcödé e\u0301 ﬁ İstanbul ǅ ΣΑΣ नमस्ते مرحبا ไทย 'ſ",  # noqa: RUF001
    "🦊👨\u200d👩\u200d👧 ½ ² Ⅷ ٣٤ １２ \ue000 \ufffd ▁a▁▁b",  # noqa: RUF001
    "a" * 300 + " " * 300 + "!" * 300 + "7" * 300,
]
# ByteLevel's own pattern, changed so that each digit stands alone and ends the text before it.
_WORDS_AND_DIGITS = (
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"
)
# Each of the first added tokens is also tested between every pair of these.
_NEIGHBORS = ("", " ", "a", "\n")
_MAX_TESTED_ADDED_TOKENS = 64


def load_fast_encoder(
    tokenizer_path: Path, reference: Encoder, added_tokens: Iterable[str]
) -> Encoder | None:
    """Return an encoder that uses fastokens, and falls back to `reference` for risky texts.

    Return None if fastokens is not installed, cannot load the file, or disagrees with `reference`
    on any test text.
    """
    try:
        import fastokens

        source = adapt_for_fastokens(tokenizer_path.read_bytes())
        tokenizer = fastokens.Tokenizer.from_json_str(source)
        cases = product(_build_test_texts(list(added_tokens)), (False, True))
        agrees = all(tokenizer.encode(*case).ids == reference(*case) for case in cases)
    except Exception as error:  # fastokens raises a bare `Exception`.
        log.info("fastokens cannot load this tokenizer, so tokenizing will be slower: %s", error)
        return None
    if not agrees:
        log.info("fastokens gives different token ids for this tokenizer, so it is not used.")
        return None

    def encode(text: str, add_special_tokens: bool) -> list[int]:
        if text.isascii() or not any(map(_may_be_recent_unicode, set(text))):
            with suppress(ValueError):  # Some texts exceed the limits of fastokens' regex engine.
                token_ids: list[int] = tokenizer.encode(text, add_special_tokens).ids
                return token_ids
        return reference(text, add_special_tokens)

    return encode


def _build_test_texts(added_tokens: list[str]) -> list[str]:
    in_context = product(_NEIGHBORS, added_tokens[:_MAX_TESTED_ADDED_TOKENS], _NEIGHBORS)
    return [*_TEST_TEXTS, *map("".join, in_context), " a".join(added_tokens)]


def _may_be_recent_unicode(character: str) -> bool:
    """Return whether the two libraries might disagree on whether this is a letter or a digit.

    They are built with different versions of Unicode.
    """
    category = unicodedata.category(character)
    return category == "Cn" or (character > "\uffff" and category[0] != "S")


def adapt_for_fastokens(tokenizer_json: bytes) -> str:
    """Return an equivalent tokenizer.json that fastokens can load. It never truncates or pads."""
    # `Raw` leaves the large vocabulary unparsed.
    fields = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
    pre_tokenizer = _replace_digits_step(msgspec.json.decode(fields.get("pre_tokenizer", b"null")))
    changes = {"pre_tokenizer": pre_tokenizer, "truncation": None, "padding": None}
    return msgspec.json.encode({**fields, **changes}).decode()


def _replace_digits_step(step: Any) -> Any:
    """Replace the `Digits` pre-tokenizer, which fastokens lacks, with an equivalent `Split`."""
    match step:
        case {
            "pretokenizers": [
                {"type": "Digits", "individual_digits": True},
                {"type": "ByteLevel", "use_regex": True, "add_prefix_space": False} as byte_level,
            ]
        }:  # Merge the two steps' patterns, because one pass takes half as long as two.
            steps = [_build_split_step(_WORDS_AND_DIGITS), byte_level | {"use_regex": False}]
            return step | {"pretokenizers": steps}
        case {"type": "Sequence", "pretokenizers": steps}:
            return step | {"pretokenizers": list(map(_replace_digits_step, steps))}
        case {"type": "Digits"}:
            return _build_split_step(r"\p{N}" if step.get("individual_digits") else r"\p{N}+")
    return step


def _build_split_step(pattern: str) -> dict[str, object]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
