from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from dyn_cli.processing.tokenizer.detokenizer import Detokenizer, TokenTextCache
from dyn_cli.processing.tokenizer.loading import load_tokenizer

# The vocabulary's first 400 tokens include the single bytes.
TOKEN_IDS = st.lists(st.integers(0, 400) | st.integers(0, 50_000), max_size=12)


def test_byte_fallback_works_with_a_decoder_that_strips_the_first_space():
    text = " 雪b🦊🦊"
    vocabulary = ["▁a", "▁Hi", "<s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.WordLevel({token: n for n, token in enumerate(vocabulary)}))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    prompt = [1, *(3 + byte for byte in "雪雪雪".encode())]
    ids = [*(3 + byte for byte in text.encode()), 2, 0]
    detokenizer = Detokenizer(tokenizer.decode, prompt, skipped_ids={2})
    assert "".join(map(detokenizer.push, ids)) == f"{text} a"


@given(TOKEN_IDS, TOKEN_IDS)
def test_cached_token_texts_do_not_change_any_delta(card, prompt, generated):
    tokenizer = load_tokenizer(card)

    def decode(ids):
        return tokenizer.decode(ids, skip_special_tokens=False)

    def detokenize(token_texts):
        detokenizer = Detokenizer(decode, prompt, {2}, token_texts)
        return [*map(detokenizer.push, generated), detokenizer.flush()]

    assert detokenize(TokenTextCache(decode)) == detokenize(None)
