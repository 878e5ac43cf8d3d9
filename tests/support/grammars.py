"""Grammar libraries on a vocabulary of single bytes, where grammars compile at once."""

import functools
import json

import tokenizers

from dyn_cli.core.errors import EngineError, InvalidRequest
from dyn_cli.core.grammar import JsonConstraint
from dyn_cli.grammar.libraries import compile_grammar, compute_token_mask, load_library
from dyn_cli.grammar.protocol import GrammarVocabulary

# As in real models: some markers are special tokens, some are added ones, and most are plain text.
SPECIAL = ["<eos>", "[TOOL_CALLS]", "<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
ADDED = ["<think>", "</think>", "<arg_key>", "</arg_value>"]
EOS = 256


def _tokenizer():
    level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {character: n for n, character in enumerate(sorted(level.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(ADDED)
    return tokenizer


def _for_transformers():
    import transformers

    return transformers.PreTrainedTokenizerFast(tokenizer_object=_tokenizer())


TOKENIZER = _tokenizer()
BYTES = GrammarVocabulary(
    size=TOKENIZER.get_vocab_size(),
    eos_token_ids=(EOS,),
    tokenizer_json=TOKENIZER.to_str,
    transformers_tokenizer=_for_transformers,
)
# Bytes that end things, so that walks end; and few letters, so that keys repeat.
_LIKELY = {*TOKENIZER.encode('""",,}]:ab\\01-.').ids, *range(EOS, BYTES.size)}


@functools.cache
def library(name):
    return load_library(name, BYTES)


def of_schema(schema):
    return JsonConstraint(json.dumps(schema))


class Compiled:
    """Raises `InvalidRequest` where a worker would refuse the rule."""

    def __init__(self, name, rule):
        self._library = library(name)
        self._source = compile_grammar(self._library, rule, BYTES)

    @classmethod
    def if_accepted(cls, name, rule):
        try:
            return cls(name, rule)
        except InvalidRequest:
            return None

    def admits(self, text):
        matcher = self._library.compile(self._source)
        return all(map(matcher.accept, TOKENIZER.encode(text).ids)) and matcher.is_finished

    def walk(self, random, limit=200):
        """A random whole answer, or None if it did not end in time."""
        matcher, ids = self._library.compile(self._source), []
        for _ in range(limit):
            try:
                bits = int.from_bytes(compute_token_mask(matcher, BYTES), "little")
            except EngineError:  # a dead end gives the client an error, and not a wrong answer
                return None
            allowed = [n for n in range(BYTES.size) if bits >> n & 1]
            likely = [n for n in allowed if n in _LIKELY and (n <= EOS or random.random() < 0.2)]
            token_id = random.choice(likely if likely and random.random() < 0.8 else allowed)
            if token_id == EOS:
                return TOKENIZER.decode(ids, skip_special_tokens=False)
            assert matcher.accept(token_id)
            ids.append(token_id)
        return None
