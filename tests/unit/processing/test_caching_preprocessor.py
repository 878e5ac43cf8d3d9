"""The frontend's optimized preprocessor must give the same token ids as the plain one."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dyn_cli.core.blocks import hash_blocks, hash_prompt, root_hash
from dyn_cli.core.processing import Chat, Text
from dyn_cli.processing.caching_preprocessor import CachingPreprocessor
from dyn_cli.processing.preprocessor import default_preprocessor
from tests.support.chats import say

CACHE_BYTES = 2**14
MARKERS = ["<|im_end|>", "<|im_start|>", "<|im_"]
AWKWARD = [*MARKERS, " ", "  ", "\n", "'s", "12", "½", "a", "\U00011de0"]
TEXTS = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=8), max_size=8).map("".join)


@pytest.fixture(scope="module")
def plain(card):
    return default_preprocessor(card)


@pytest.fixture(scope="module")
def caching(card):
    preprocessor = CachingPreprocessor(card, CACHE_BYTES)
    preprocessor.warm_up()
    assert preprocessor.is_fast
    return preprocessor


@settings(max_examples=300)
@given(st.lists(TEXTS, min_size=1, max_size=4), st.booleans())
def test_the_token_ids_equal_the_plain_preprocessors(plain, caching, texts, add_special_tokens):
    messages = [say(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)]
    chat = Chat(messages=messages, add_special_tokens=add_special_tokens)
    for source in (chat, Text(texts[0], add_special_tokens)):
        # The second call can be served from the cache.
        first, second = caching.encode(source), caching.encode(source)
        assert first.tolist() == second.tolist() == plain.encode(source).token_ids
    assert 0 < caching.cache.size_bytes <= CACHE_BYTES


@given(
    st.integers(0, 1200) | st.integers(8000, 17000),
    st.sampled_from([1, 16, 72, 512]),
    st.sampled_from([None, "salt"]),
)
def test_cached_block_hashes_equal_the_plain_ones(length, block_size, salt):
    arguments = list(range(length)), block_size, root_hash(salt)
    assert hash_prompt(*arguments) == hash_blocks(*arguments)
