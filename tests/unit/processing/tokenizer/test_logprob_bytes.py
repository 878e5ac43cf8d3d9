"""The bytes that logprobs show for a token."""

import tokenizers

from dyn_cli.processing.tokenizer.token_bytes import TokenBytes


def test_sentencepiece_tokens_keep_their_space_and_their_bytes():
    model = tokenizers.models.BPE({"a": 0, "▁b": 1, "<0xE9>": 2}, [], byte_fallback=True)
    tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    spell = TokenBytes(tokenizer.decode, tokenizer.id_to_token, letter_id=0)
    assert [spell(token_id) for token_id in (1, 2, 99)] == [b" b", b"\xe9", b""]
