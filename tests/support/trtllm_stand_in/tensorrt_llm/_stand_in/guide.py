"""Guided decoding, with llguidance alone."""

from functools import cache
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer


@cache
def _tokenizer(directory, eos):
    return LLTokenizer(Path(directory, "tokenizer.json").read_text(), eos_token=eos)


class Guide:
    def __init__(self, args, params):
        if args.guided_decoding_backend != "llguidance":
            raise ValueError("the stand-in guides only with guided_decoding_backend=llguidance")
        tokenizer = _tokenizer(str(args.model), params.end_id)
        grammar = LLMatcher.grammar_from_lark(params.guided_decoding.grammar)
        self._matcher = LLMatcher(tokenizer, grammar)

    def restrict(self, logits):
        allowed = self._matcher.compute_logit_bias()
        return {n: logits.get(n, 0.0) for n, bias in enumerate(allowed) if bias}

    def accept(self, token_id):
        assert self._matcher.consume_token(token_id)
