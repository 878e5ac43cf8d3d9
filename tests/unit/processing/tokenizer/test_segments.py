from concurrent.futures import ThreadPoolExecutor

from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from dyn_cli.processing.digest_cache import DigestCache
from dyn_cli.processing.tokenizer.segments import SegmentCache, find_boundary_tokens

SHORT_SEGMENT_BYTES = 4096
FLAGS = st.fixed_dictionaries(
    dict.fromkeys(("lstrip", "rstrip", "normalized", "special"), st.booleans())
    | {"single_word": st.sampled_from([False] * 7 + [True])}
)
ADDED_TOKENS = st.dictionaries(
    st.sampled_from(["<a>", "<b>", "<a>b", "b<a", ">", " <", "[c"]), FLAGS
)


@settings(max_examples=300)
@given(ADDED_TOKENS, st.lists(st.sampled_from(["<a>", "<b>", "[c", "b", " ", "<"]), max_size=10))
def test_splitting_changes_no_id_whatever_the_added_tokens(added, pieces):
    tokenizer = Tokenizer(models.BPE({c: n for n, c in enumerate("▁<>[abc")}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.add_tokens([AddedToken(text, **flags) for text, flags in added.items()])
    boundaries = find_boundary_tokens(tokenizer.get_added_tokens_decoder().values(), "".join(added))

    def encode(text):
        return tokenizer.encode(text).ids

    text = "".join(pieces)
    assert SegmentCache(boundaries, DigestCache(2**14)).encode(
        text, None, encode
    ).tolist() == encode(text)


def encode_letters(text):
    return list(map(ord, text))


def list_misses(cache, text, salt=None):
    """Encode `text`, and return the segments that the cache had to tokenize."""
    misses = []

    def encode(segment):
        misses.append(segment)
        return encode_letters(segment)

    assert cache.encode(text, salt, encode).tolist() == encode_letters(text)
    return misses


def test_only_new_segments_are_tokenized():
    cache = SegmentCache(["<s>"], DigestCache(2**15))
    assert list_misses(cache, "<s>a<s>b<s>a") == ["<s>a", "<s>b"]
    assert list_misses(cache, "<s>a<s>c") == ["<s>c"]


def test_different_salts_share_no_segments():
    cache = SegmentCache(["<s>"], DigestCache(2**15))
    assert list_misses(cache, "<s>a") == list_misses(cache, "<s>a", "other") == ["<s>a"]


def test_the_least_recently_used_segment_is_evicted():
    cache = SegmentCache(["<s>"], DigestCache(2 * SHORT_SEGMENT_BYTES))
    list_misses(cache, "<s>a<s>b<s>a<s>c")
    assert list_misses(cache, "<s>a<s>c<s>b") == ["<s>b"]


def test_a_segment_larger_than_the_cache_is_encoded_and_evicts_nothing():
    cache, huge = SegmentCache(["<s>"], DigestCache(SHORT_SEGMENT_BYTES)), "<s>" + "b" * 5000
    list_misses(cache, "<s>a" + huge)
    assert list_misses(cache, "<s>a" + huge) == [huge]


def test_threads_can_share_a_cache_that_is_evicting():
    store = DigestCache(4 * SHORT_SEGMENT_BYTES)
    cache = SegmentCache(["<s>"], store)
    texts = ["".join(f"<s>{n * step % 7}" for n in range(50)) for step in range(100)]
    with ThreadPoolExecutor(4) as threads:
        results = list(
            threads.map(lambda text: cache.encode(text, None, encode_letters).tolist(), texts)
        )
    assert results == list(map(encode_letters, texts))
    assert store.size_bytes == 4 * SHORT_SEGMENT_BYTES


def test_a_long_history_needs_only_its_changed_segments_tokenized():
    cache = SegmentCache(["<s>"], DigestCache(2**22))
    segments = [f"<s>{n} {'a' * 900}" for n in range(60)]
    assert list_misses(cache, "".join(segments[:50])) == segments[:50]
    assert list_misses(cache, "".join(segments)) == segments[50:]
    assert list_misses(cache, "".join(segments), "other") == segments
    segments[3] = "<s>edited"
    assert list_misses(cache, "".join(segments)) == ["<s>edited"]
