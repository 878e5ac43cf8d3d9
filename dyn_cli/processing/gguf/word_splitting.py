"""The rules by which byte-level tokenizers split text into words, before they merge bytes.

A GGUF file has only a name for its rules, in `tokenizer.ggml.pre`. The patterns here match what the
models' own tokenizer.json files match.
"""

from typing import NamedTuple


class WordSplitting(NamedTuple):
    """One family's rules."""

    patterns: tuple[str, ...]
    """Regular expressions, each of which splits the pieces that the one before it has left."""
    ignores_merges: bool = False
    """Whether a word that is in the vocabulary becomes that token, whatever the merges say."""
    adds_bos: bool = False
    """The default of `tokenizer.ggml.add_bos_token`."""
    composes_unicode: bool = False
    """Whether text is normalized to NFC first."""


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_START = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_WHITESPACE}",
)


def _build_gpt4_pattern(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (f"{_CONTRACTION}|{_WORD_START}[{letters}]+|{digits}|{symbols}|{_WHITESPACE}",)


def _build_cased_pattern(digits: str, word_end: str = "") -> tuple[str]:
    """Return a pattern that also splits `camelCase`."""
    words = (f"{_WORD_START}{_UPPER}{a}{_LOWER}{b}{word_end}" for a, b in ("*+", "+*"))
    return ("|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _WHITESPACE]),)


_NAMES_BY_RULES = {
    WordSplitting((_GPT2,)): "gpt-2 phi-2 mpt olmo",
    WordSplitting((_ONE_DIGIT, _GPT2)): "smollm starcoder refact command-r codeshell exaone",
    WordSplitting(_build_gpt4_pattern(_THREE_DIGITS), ignores_merges=True, adds_bos=True): (
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral lfm2"
    ),
    WordSplitting(_build_gpt4_pattern(_THREE_DIGITS)): "dbrx smaug-bpe glm4 chatglm-bpe",
    WordSplitting(_build_gpt4_pattern(_ONE_DIGIT)): "stablelm2 hunyuan",
    WordSplitting(_build_gpt4_pattern(_ONE_DIGIT), composes_unicode=True): (
        "qwen2 deepseek-r1-qwen"
    ),
    WordSplitting(_build_gpt4_pattern(_ONE_DIGIT, r"\p{L}\p{M}"), composes_unicode=True): "qwen35",
    WordSplitting(_build_cased_pattern(_THREE_DIGITS, f"{_CONTRACTION}?")): (
        "gpt-4o llama4 minimax-m2"
    ),
    WordSplitting(_build_cased_pattern(_ONE_DIGIT), ignores_merges=True, adds_bos=True): "tekken",
    WordSplitting(_DEEPSEEK_V3): "deepseek-v3 hunyuan-dense",
}
WORD_SPLITTINGS = {
    name: rules for rules, names in _NAMES_BY_RULES.items() for name in names.split()
}
"""The rules for each value of `tokenizer.ggml.pre` that dyn knows."""
