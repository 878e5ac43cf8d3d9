"""Tokenizers that are rebuilt from a GGUF file, compared with the original and with llama.cpp's."""

import json
import random
from contextlib import closing
from pydoc_data.topics import topics

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from dyn_cli.backends.llamacpp.model import LlamaModel
from dyn_cli.core.errors import ConfigError
from dyn_cli.processing.gguf.conversion import convert_metadata
from dyn_cli.processing.gguf.vocabulary import TokenType
from dyn_cli.processing.gguf.word_splitting import WORD_SPLITTINGS
from tests.support.gguf_models import build_vocabulary, write_metadata

_PIECES = [
    *(
        "Hello",
        "world",
        "camelCase",
        "HTTPServer",
        "it's",
        "WE'LL",
        "naïve",
        "Привет",
        "雪",
        "かな",
    ),
    *("🦊", "नमस्ते", "7", "2024", "1234567", "x1", "...", "/", "(a)", "==", "_id", "<|im_end|>"),
    *(" ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n"),
]
TEXTS = [
    topics["assignment"][:2000],
    *("".join(random.Random(seed).choices(_PIECES, k=30)) for seed in range(40)),
]


def rebuild_tokenizer(path):
    return Tokenizer.from_str(convert_metadata(path).files["tokenizer.json"].decode())


def check_against_llama_cpp(path, texts=TEXTS):
    tokenizer = rebuild_tokenizer(path)
    with closing(LlamaModel(str(path), vocab_only=True)) as reference:
        for text in texts:
            assert tokenizer.encode(text).ids == reference.tokenize(text), text


def describe_bpe(tokenizer):
    """Return a trained tokenizer's tokens in the order of their ids, and its merges."""
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(m) for m in model["merges"]]


@pytest.fixture(scope="module")
def unsplit_vocabulary():
    """A byte-level vocabulary whose tokens cross word boundaries, so that a wrong split shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=["<s>", "<|im_end|>"], **options)
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokens, merges = describe_bpe(tokenizer)
    types = [TokenType.CONTROL.value] * 2 + [TokenType.NORMAL.value] * (len(tokens) - 2)
    keys = {"tokens": tokens, "merges": merges, "token_type": types}
    return build_vocabulary(**keys, bos_token_id=0, eos_token_id=1)


def test_the_test_models_tokenizer_is_rebuilt_exactly(model, tmp_path):
    rebuilt = rebuild_tokenizer(write_metadata(tmp_path / "m.gguf", build_vocabulary()))
    original = Tokenizer.from_file(str(model / "tokenizer.json"))
    for text in TEXTS:
        token_ids = original.encode(text).ids
        assert rebuilt.encode(text).ids == token_ids
        assert rebuilt.decode(token_ids) == original.decode(token_ids)


@pytest.mark.parametrize("name", WORD_SPLITTINGS)
def test_each_familys_words_are_split_as_llama_cpp_splits_them(unsplit_vocabulary, tmp_path, name):
    metadata = unsplit_vocabulary | {"tokenizer.ggml.pre": name}
    texts = TEXTS
    if r"\p{Lu}" in WORD_SPLITTINGS[name].patterns[0]:
        # llama.cpp only approximates these families' rules for marks and letter case outside ASCII.
        texts = [text.encode("ascii", "ignore").decode() for text in TEXTS]
    check_against_llama_cpp(write_metadata(tmp_path / "m.gguf", metadata), texts)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"add_space_prefix": False},
        {"add_bos_token": False, "add_eos_token": True},
        {"model": "gemma4"},
    ],
    ids=str,
)
def test_a_sentencepiece_vocabulary_encodes_as_in_llama_cpp(tmp_path, changes):
    trained = Tokenizer(models.BPE())
    trained.normalizer = normalizers.Replace(" ", "▁")
    trained.pre_tokenizer = pre_tokenizers.Split("\n", "isolated")
    trainer = trainers.BpeTrainer(vocab_size=400, show_progress=False)
    trained.train_from_iterator(TEXTS[:1], trainer)  # only English, so the rest needs byte tokens
    pieces, merges = describe_bpe(trained)
    kinds = {
        "<unk>": TokenType.UNKNOWN,
        **dict.fromkeys(("<s>", "<|im_end|>"), TokenType.CONTROL),
        **{f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)},
        **dict.fromkeys(pieces, TokenType.NORMAL),
    }
    keys = {
        "model": "llama",
        "pre": "default",
        "tokens": list(kinds),
        "token_type": list(map(int, kinds.values())),
        "scores": [-float(rank) for rank in range(len(kinds))],
        "merges": merges,
    }
    ids = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    path = write_metadata(tmp_path / "m.gguf", build_vocabulary(**keys | ids | changes))
    check_against_llama_cpp(path)
    tokenizer, text = rebuild_tokenizer(path), " An  object\nnamed 雪🦊"
    assert tokenizer.decode(tokenizer.encode(text).ids) == text


@pytest.mark.parametrize("changes", [{"pre": "new-family"}, {"model": "rwkv"}], ids=str)
def test_an_unknown_kind_of_tokenizer_must_come_from_elsewhere(tmp_path, changes):
    path = write_metadata(tmp_path / "m.gguf", build_vocabulary(300, **changes))
    with pytest.raises(ConfigError, match=r"cannot rebuild .* as --tokenizer"):
        convert_metadata(path)
    assert "tokenizer.json" not in convert_metadata(path, with_tokenizer=False).files
