"""Block hashes of prompts that have media."""

from hypothesis import given
from hypothesis import strategies as st

from dyn_cli.core.blocks import CacheIdentity, hash_blocks, root_hash
from dyn_cli.core.media import MediaSpan
from dyn_cli.kvcache.events.translation import HashTranslator

TOKENS = list(range(48))


def test_an_item_changes_the_hashes_from_its_first_block_on():
    text = hash_blocks(TOKENS, 4, root_hash())
    red, blue = (
        CacheIdentity(media=[MediaSpan(digest, 11, 6)]).hash_prompt(TOKENS, 4) for digest in "rb"
    )
    assert red[:2] == blue[:2] == text[:2]
    assert len({*text[2:], *red[2:], *blue[2:]}) == 3 * len(text[2:])


@given(
    bounds=st.sets(st.integers(0, 48), max_size=8).map(sorted),
    page_size=st.sampled_from([1, 2, 4, 6]),
    cuts=st.sets(st.integers(1, 7)).map(sorted),
)
def test_router_scheduler_and_translator_agree(bounds, page_size, cuts):
    pairs = zip(bounds[::2], bounds[1::2], strict=False)
    media = [MediaSpan(str(start % 3), start, end - start) for start, end in pairs]
    identity, translator = (
        CacheIdentity("salt", None, media),
        HashTranslator(page_size, min_block_size=6),
    )
    block_size, scheduled, translated = translator.block_size, [], []
    for first, last in zip([0, *cuts], [*cuts, 48 // page_size], strict=True):
        start, end = first * page_size, last * page_size
        identity.extend_hashes(scheduled, TOKENS, block_size, end // block_size)
        spans = [
            MediaSpan(span.digest, position - start, 1)
            for span in media
            for position in range(max(span.start, start), min(span.end, end))
        ]
        pages, parent = range(first, last), first - 1 if first else None
        translated += translator.store(pages, parent, TOKENS[start:end], "salt", media=spans).hashes
    assert identity.hash_prompt(TOKENS, block_size) == scheduled == translated
