"""Builds the content of a tokenizer.json from a GGUF file's vocabulary."""

from typing import Any

from dyn_cli.core.errors import ConfigError
from dyn_cli.processing.gguf.vocabulary import GgufVocabulary, TokenType
from dyn_cli.processing.gguf.word_splitting import WORD_SPLITTINGS

_Json = dict[str, Any]

_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece writes this for a space
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}


def build_tokenizer_json(vocabulary: GgufVocabulary, architecture: str) -> _Json:
    """Return the tokenizer, or raise `ConfigError` if dyn does not know its kind."""
    ids_by_text = {text: token_id for token_id, text in enumerate(vocabulary.tokens)}
    if vocabulary.model in ("llama", "gemma4"):
        parts, adds_bos = _build_sentencepiece_parts(vocabulary, ids_by_text), True
    elif vocabulary.model == "gpt2" and vocabulary.pre in WORD_SPLITTINGS:
        parts = _build_byte_level_parts(vocabulary, ids_by_text)
        adds_bos = WORD_SPLITTINGS[vocabulary.pre].adds_bos
    else:
        raise ConfigError(
            f"dyn cannot rebuild this GGUF file's tokenizer (tokenizer.ggml.model is "
            f"{vocabulary.model!r}, and tokenizer.ggml.pre is {vocabulary.pre!r}). Pass the "
            "repository that the file was made from as --tokenizer."
        )
    if vocabulary.add_bos_token is not None:
        adds_bos = vocabulary.add_bos_token
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": _list_added_tokens(vocabulary, architecture),
        "post_processor": _build_post_processor(vocabulary, adds_bos),
        **parts,
    }


def _build_byte_level_parts(vocabulary: GgufVocabulary, ids_by_text: dict[str, int]) -> _Json:
    rules = WORD_SPLITTINGS[vocabulary.pre]
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in rules.patterns
    ]
    return {
        "normalizer": {"type": "NFC"} if rules.composes_unicode else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
        "decoder": _BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "ignore_merges": rules.ignores_merges,
            "vocab": ids_by_text,
            "merges": _read_merges(vocabulary, ids_by_text),
        },
    }


def _build_sentencepiece_parts(vocabulary: GgufVocabulary, ids_by_text: dict[str, int]) -> _Json:
    normalizers: list[_Json] = [
        {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE_MARK}
    ]
    decoders: list[_Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if vocabulary.model == "llama" and vocabulary.add_space_prefix is not False:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE_MARK})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    find_merges = _derive_merges if vocabulary.model == "llama" else _read_merges
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": vocabulary.get_text(vocabulary.unknown_token_id),
            "byte_fallback": True,
            "fuse_unk": True,
            "vocab": ids_by_text,
            "merges": find_merges(vocabulary, ids_by_text),
        },
    }


def _read_merges(vocabulary: GgufVocabulary, ids_by_text: dict[str, int]) -> list[tuple[str, str]]:
    """Split each stored merge at its space. One with an unknown token could never give an id."""
    merges = []
    for merge in vocabulary.merges:
        cut = merge.find(" ", 1)
        left, right = merge[:cut], merge[cut + 1 :]
        if left in ids_by_text and right in ids_by_text and left + right in ids_by_text:
            merges.append((left, right))
    return merges


def _derive_merges(
    vocabulary: GgufVocabulary, ids_by_text: dict[str, int]
) -> list[tuple[str, str]]:
    """List every pair of tokens that makes another, in the order of that token's score.

    SentencePiece stores no merges. It always joins the neighbours that give the best score.
    """
    added = vocabulary.list_added_tokens()
    scores = dict(enumerate(vocabulary.scores))
    by_score = sorted(ids_by_text.items(), key=lambda entry: -scores.get(entry[1], 0))
    return [
        (text[:cut], text[cut:])
        for text, token_id in by_score
        if token_id not in added
        for cut in range(1, len(text))
        if text[:cut] in ids_by_text and text[cut:] in ids_by_text
    ]


def _list_added_tokens(vocabulary: GgufVocabulary, architecture: str) -> list[_Json]:
    end_token_ids, entries = vocabulary.list_end_token_ids(), []
    # Phi-3's role tokens swallow the line break after them, which its files do not record.
    is_phi3 = architecture == "phi3" and vocabulary.model == "llama"
    for token_id, kind in vocabulary.list_added_tokens().items():
        text = vocabulary.tokens[token_id]
        entries.append(
            {
                "id": token_id,
                "content": text,
                "special": kind != TokenType.USER_DEFINED or token_id in end_token_ids,
                "rstrip": is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
                "lstrip": False,
                "single_word": False,
                "normalized": False,
            }
        )
    return entries


def _build_post_processor(vocabulary: GgufVocabulary, adds_bos: bool) -> _Json | None:
    """Return the step that puts the BOS token before a text, and the EOS token after it."""
    bos = vocabulary.get_text(vocabulary.bos_token_id) if adds_bos else None
    eos = vocabulary.get_text(vocabulary.eos_token_id) if vocabulary.add_eos_token else None
    if not (bos or eos):
        return None

    def wrap(sequence: str) -> list[_Json]:
        before, after = (
            [{"SpecialToken": {"id": text, "type_id": 0}}] if text else [] for text in (bos, eos)
        )
        return [*before, {"Sequence": {"id": sequence, "type_id": 0}}, *after]

    tokens = ((bos, vocabulary.bos_token_id), (eos, vocabulary.eos_token_id))
    return {
        "type": "TemplateProcessing",
        "single": wrap("A"),
        "pair": wrap("A") + wrap("B"),
        "special_tokens": {
            text: {"id": text, "ids": [token_id], "tokens": [text]}
            for text, token_id in tokens
            if text
        },
    }
