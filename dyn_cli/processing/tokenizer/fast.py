"""fastokens in the place of tokenizers 0.x, for the models on which the two agree."""

import logging
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import msgspec

log = logging.getLogger(__name__)

Encode = Callable[[str, bool], list[int]]
"""Takes a text, and whether to add special tokens."""

_TRIALS = [
    "",
    "The quick brown fox's friends aren't here; THEY'LL be   1234567.89  km away, I'd say.",
    "def f(x):\n\tif x:\r\n        return {'a': [1, 2]}  \n\n\n   # done   ",
    " \u00a0\u2003\u2028\u3000\x0b\x0c\x1c\x85\u180e\u200b\ufeff\x00\x7f a",
    "雪が降る。한국어 Ünïcödé e\u0301 ﬁ İstanbul ǅ ΣΑΣ नमस्ते مرحبا ไทย 'ſ",  # noqa: RUF001
    "🦊👨\u200d👩\u200d👧 ½ ² Ⅷ ٣٤ １２ \ue000 \ufffd ▁a▁▁b",  # noqa: RUF001
    "a" * 300 + " " * 300 + "!" * 300 + "7" * 300,
]
# ByteLevel's own pattern, in which a digit stands alone and counts as the end of the text.
_WORDS_AND_DIGITS = (
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"
)
_NEIGHBOURS = ("", " ", "a", "\n")
_TRIED_TOKENS = 64


def fast_encoder(file: Path, plain: Encode, added_tokens: Iterable[str]) -> Encode | None:
    """None if fastokens is missing, cannot read the file, or gives other ids for any trial."""
    try:
        import fastokens

        tokenizer = fastokens.Tokenizer.from_json_str(adapt_for_fastokens(file.read_bytes()))
        added = list(added_tokens)
        beside = product(_NEIGHBOURS, added[:_TRIED_TOKENS], _NEIGHBOURS)
        texts = [*_TRIALS, *map("".join, beside), " a".join(added)]
        trials = product(texts, (False, True))
        agrees = all(tokenizer.encode(*trial).ids == plain(*trial) for trial in trials)
    except Exception as error:  # it raises nothing narrower
        log.info("fastokens cannot take this tokenizer, so prompts cost more: %s", error)
        return None

    def encode(text: str, add_special_tokens: bool) -> list[int]:
        if text.isascii() or not any(map(_is_novel, set(text))):
            with suppress(ValueError):  # its regular expressions have limits
                token_ids: list[int] = tokenizer.encode(text, add_special_tokens).ids
                return token_ids
        return plain(text, add_special_tokens)

    if not agrees:
        log.info("fastokens gives other ids for this tokenizer, so it is not used.")
    return encode if agrees else None


def _is_novel(character: str) -> bool:
    """The two know different versions of Unicode, and so different letters and digits."""
    category = unicodedata.category(character)
    return category == "Cn" or (character > "\uffff" and category[0] != "S")


def adapt_for_fastokens(data: bytes) -> str:
    """The same tokenizer, without the steps that fastokens lacks or that dyn turns off."""
    parts = msgspec.json.decode(data, type=dict[str, msgspec.Raw])  # the vocabulary stays text
    splitting = _without_digits(msgspec.json.decode(parts.get("pre_tokenizer", b"null")))
    changes = {"pre_tokenizer": splitting, "truncation": None, "padding": None}
    return msgspec.json.encode({**parts, **changes}).decode()


def _without_digits(step: Any) -> Any:
    match step:
        case {
            "pretokenizers": [
                {"type": "Digits", "individual_digits": True},
                {"type": "ByteLevel", "use_regex": True, "add_prefix_space": False} as to_bytes,
            ]
        }:  # one pass takes half as long as two
            return step | {
                "pretokenizers": [_split(_WORDS_AND_DIGITS), to_bytes | {"use_regex": False}]
            }
        case {"type": "Sequence", "pretokenizers": steps}:
            return step | {"pretokenizers": list(map(_without_digits, steps))}
        case {"type": "Digits"}:
            return _split(r"\p{N}" if step.get("individual_digits") else r"\p{N}+")
    return step


def _split(pattern: str) -> dict[str, object]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
