"""Runs the grammar libraries on a vocabulary of single bytes, where grammars compile quickly."""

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


@functools.cache
def _build_tokenizer(more_special=()):
    level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {character: n for n, character in enumerate(sorted(level.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(ADDED)
    tokenizer.add_special_tokens([token for token in more_special if token not in ADDED])
    return tokenizer


@functools.cache
def _build_vocabulary(more_special=()):
    tokenizer = _build_tokenizer(more_special)

    def load_transformers_tokenizer():
        import transformers

        copy = tokenizers.Tokenizer.from_str(tokenizer.to_str())
        return transformers.PreTrainedTokenizerFast(tokenizer_object=copy)

    return GrammarVocabulary(
        size=tokenizer.get_vocab_size(),
        eos_token_ids=(EOS,),
        load_tokenizer_json=tokenizer.to_str,
        load_transformers_tokenizer=load_transformers_tokenizer,
    )


TOKENIZER = _build_tokenizer()
BYTE_VOCABULARY = _build_vocabulary()
# Random output favours closing punctuation, so that it ends, and two letters, so that keys repeat.
_PREFERRED_TOKENS = set(TOKENIZER.encode('""",,}]:ab\\01-.').ids)


@functools.cache
def get_library(name, more_special=()):
    return load_library(name, _build_vocabulary(more_special))


@functools.cache
def _unpack_mask(mask, size):
    """Return a mask's token ids, and the preferred ones among them. Few masks are distinct."""
    bits = int.from_bytes(mask, "little")
    allowed = [n for n in range(size) if bits >> n & 1]
    return allowed, [n for n in allowed if n in _PREFERRED_TOKENS or n >= EOS]


def make_json_constraint(schema):
    return JsonConstraint(json.dumps(schema))


class CompiledGrammar:
    """A rule compiled by one library. Raises `InvalidRequest` if a worker would reject the rule."""

    def __init__(self, name, rule, more_special=()):
        """`more_special` is a tuple of further special tokens for the vocabulary."""
        self._library = get_library(name, more_special)
        self._tokenizer = _build_tokenizer(more_special)
        self._vocabulary = _build_vocabulary(more_special)
        self._source = compile_grammar(self._library, rule, self._vocabulary)

    @classmethod
    def if_accepted(cls, name, rule):
        """Return the compiled rule, or None if the library rejects it."""
        try:
            return cls(name, rule)
        except InvalidRequest:
            return None

    def admits(self, text):
        """Return whether the text is a complete match."""
        matcher = self._library.compile(self._source)
        return all(map(matcher.accept, self._tokenizer.encode(text).ids)) and matcher.is_finished

    def walk(self, random, limit=200):
        """Return a random complete output, or None if it did not end within `limit` tokens."""
        matcher, ids = self._library.compile(self._source), []
        for _ in range(limit):
            try:
                mask = compute_token_mask(matcher, self._vocabulary)
            except EngineError:  # a dead end gives the client an error, not invalid output
                return None
            allowed, preferred = _unpack_mask(bytes(mask), self._vocabulary.size)
            likely = [n for n in preferred if n <= EOS or random.random() < 0.2]
            token_id = random.choice(likely if likely and random.random() < 0.8 else allowed)
            if token_id == EOS:
                return self._tokenizer.decode(ids, skip_special_tokens=False)
            assert matcher.accept(token_id)
            ids.append(token_id)
        return None
