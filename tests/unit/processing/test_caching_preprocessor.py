"""Every fast path gives the plain path's result."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from dyn_cli.core.blocks import hash_blocks, hash_prompt, root_hash
from dyn_cli.core.processing import Chat, Text
from dyn_cli.processing.caching_preprocessor import CachingPreprocessor
from dyn_cli.processing.preprocessor import default_preprocessor
from dyn_cli.processing.tokenizer import fast
from dyn_cli.processing.tokenizer.detokenizer import Detokenizer, TokenTextCache
from dyn_cli.processing.tokenizer.loading import load_tokenizer
from dyn_cli.processing.tokenizer.segments import SegmentCache, cut_points
from tests.support.chats import say

AWKWARD = [
    "<|im_end|>",
    "<|im_start|>",
    "<|im_",
    " ",
    "  ",
    "\n",
    "'s",
    "12",
    "½",
    "a",
    "\U00011de0",
]
TEXTS = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=8), max_size=8).map("".join)


@pytest.fixture(scope="module")
def preprocessors(card):
    (quick := CachingPreprocessor(card, 2**14)).speed_up()
    assert quick.is_fast
    return default_preprocessor(card), quick


@settings(max_examples=300)
@given(st.lists(TEXTS, min_size=1, max_size=4), st.booleans())
def test_the_ids_are_the_plain_ones(preprocessors, texts, adds):
    plain, quick = preprocessors
    messages = [say(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)]
    for source in (Chat(messages=messages, add_special_tokens=adds), Text(texts[0], adds)) * 2:
        assert quick.encode(source) == plain.encode(source)
    assert 0 < quick.cache.bytes <= 2**14


FLAGS = st.fixed_dictionaries(
    dict.fromkeys(("lstrip", "rstrip", "normalized", "special"), st.booleans())
    | {"single_word": st.sampled_from([False] * 7 + [True])}
)
ADDED = st.dictionaries(st.sampled_from(["<a>", "<b>", "<a>b", "b<a", ">", " <", "[c"]), FLAGS)


@settings(max_examples=300)
@given(ADDED, st.lists(st.sampled_from(["<a>", "<b>", "[c", "b", " ", "<"]), max_size=10))
def test_cuts_are_safe_whatever_the_added_tokens(added, pieces):
    tokenizer = Tokenizer(models.BPE({c: n for n, c in enumerate("▁<>[abc")}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.add_tokens([AddedToken(text, **flags) for text, flags in added.items()])
    cuts = cut_points(tokenizer.get_added_tokens_decoder().values(), "".join(added))

    def encode(text):
        return tokenizer.encode(text).ids

    assert SegmentCache(cuts, 2**14).encode(text := "".join(pieces), None, encode) == encode(text)


def test_only_the_news_is_tokenized_and_salts_share_nothing():
    cache, asked = SegmentCache(["<s>"], 2**15), []
    for text, salt in [("<s>a<s>b", None), ("<s>a<s>c", None), ("<s>a", "other")]:
        cache.encode(text, salt, lambda part: asked.append(part) or [1])
    assert asked == ["<s>a", "<s>b", "<s>c", "<s>a"]


def test_a_tokenizer_that_disagrees_is_not_used(model):
    assert fast.fast_encoder(model / "tokenizer.json", lambda *_: [1], []) is None


def test_digits_become_a_split():
    given = {"pre_tokenizer": {"type": "Digits", "individual_digits": False}, "padding": {}}
    changed = json.loads(fast.adapt_for_fastokens(json.dumps(given).encode()))
    assert (changed["pre_tokenizer"]["pattern"], changed["padding"]) == ({"Regex": r"\p{N}+"}, None)


IDS = st.lists(st.integers(0, 400) | st.integers(0, 50_000), max_size=12)  # the first are bytes


@given(IDS, IDS)
def test_remembered_token_texts_change_no_delta(card, prompt, answer):
    def decode(ids):
        return load_tokenizer(card).decode(ids, skip_special_tokens=False)

    def texts(alone):
        detokenizer = Detokenizer(decode, prompt, {2}, alone)
        return [*map(detokenizer.push, answer), detokenizer.flush()]

    assert texts(TokenTextCache(decode)) == texts(None)


@given(st.integers(0, 1200), st.sampled_from([1, 16, 72, 512]), st.sampled_from([None, "salt"]))
def test_remembered_hashes_are_the_plain_ones(length, block_size, salt):
    asked = list(range(length)), block_size, root_hash(salt)
    assert hash_prompt(*asked) == hash_blocks(*asked)
