import json

from dyn_cli.processing.tokenizer.fast import adapt_for_fastokens, load_fast_encoder


def test_fastokens_is_not_used_if_it_disagrees_with_the_reference(model):
    assert load_fast_encoder(model / "tokenizer.json", lambda *_: [1], []) is None


def test_a_digits_step_becomes_a_split_and_padding_is_dropped():
    original = {"pre_tokenizer": {"type": "Digits", "individual_digits": False}, "padding": {}}
    adapted = json.loads(adapt_for_fastokens(json.dumps(original).encode()))
    assert adapted["pre_tokenizer"]["pattern"] == {"Regex": r"\p{N}+"}
    assert adapted["padding"] is None
