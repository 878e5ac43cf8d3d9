"""xgrammar. It compiles nearly any schema and skips what it lacks, so dyn decides what it gets."""

import json
import re
from functools import lru_cache, partial
from typing import Any

import torch
import xgrammar

from dyn_cli.core import grammar as g
from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.grammar.protocol import CACHED_GRAMMARS, GrammarLibrary, GrammarVocabulary
from dyn_cli.grammar.schema import plain_schema
from dyn_cli.grammar.xgrammar_schema import check_regex, narrow

_THREADS = 2


def load(vocabulary: GrammarVocabulary, max_whitespace: int) -> GrammarLibrary:
    return _Library(vocabulary, max_whitespace)


class _Library:
    def __init__(self, vocabulary: GrammarVocabulary, max_whitespace: int) -> None:
        try:
            tokenizer = xgrammar.TokenizerInfo.from_huggingface(
                vocabulary.transformers_tokenizer(),
                vocab_size=vocabulary.size,
                stop_token_ids=list(vocabulary.eos_token_ids),
            )
        except (ValueError, RuntimeError) as error:
            raise ConfigError(f"it cannot read the tokenizer: {error}") from error
        self._compiler = xgrammar.GrammarCompiler(
            tokenizer, max_threads=_THREADS, cache_enabled=False
        )
        self._max_whitespace = max(max_whitespace, 1)  # xgrammar takes no lower limit
        self._compiled = lru_cache(CACHED_GRAMMARS)(self._compile)

    def translate(self, rule: g.GrammarRule) -> str:
        tag = {"type": "structural_tag", "format": _format(rule, self._max_whitespace)}
        return json.dumps(tag, ensure_ascii=False)

    def compile(self, source: str) -> "_Matcher":
        return _Matcher(xgrammar.GrammarMatcher(self._compiled(source)))

    def _compile(self, source: str) -> Any:
        try:
            return self._compiler.compile_structural_tag(source)
        except (RuntimeError, ValueError) as error:
            message = re.sub(r"\[[\d:]+\] \S+: (Check failed: .*? is false: )?", "", str(error))
            raise InvalidRequest(" ".join(message.split())[:500].rstrip(".")) from error


class _Matcher:
    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def fill(self, mask: bytearray) -> None:
        self._matcher.fill_next_token_bitmask(torch.frombuffer(mask, dtype=torch.int32))

    def accept(self, token_id: int) -> bool:
        return bool(self._matcher.accept_token(token_id))

    @property
    def is_finished(self) -> bool:
        return bool(self._matcher.is_completed())


def _format(rule: g.GrammarRule, max_whitespace: int) -> dict[str, Any]:
    nested = partial(_format, max_whitespace=max_whitespace)
    match rule:
        case g.JsonConstraint():
            narrow(schema := plain_schema(rule))
            return {
                "type": "json_schema",
                "json_schema": schema,
                "max_whitespace_cnt": max_whitespace,
            }
        case g.RegexConstraint(""):
            return nested(g.LiteralRule(""))
        case g.RegexConstraint(pattern):
            check_regex(pattern)
            return {"type": "regex", "pattern": pattern}
        case g.ChoiceConstraint(options):
            return nested(g.AlternativesRule(tuple(map(g.LiteralRule, options))))
        case g.EbnfConstraint(source) if rule.is_lark:
            return {"type": "grammar", "grammar": source, "syntax": "lark"}
        case g.EbnfConstraint(source):
            return {"type": "grammar", "grammar": source}
        case g.LiteralRule(text):
            return {"type": "const_string", "value": text}
        case g.FreeTextRule(excludes, until):
            free = {"type": "any_text", "excludes": [e for e in excludes if e != until]}
            return {"type": "tag", "begin": "", "content": free, "end": until} if until else free
        case g.SequenceRule(rules):
            return {"type": "sequence", "elements": list(map(nested, rules))}
        case g.AlternativesRule(rules):
            return {"type": "or", "elements": list(map(nested, rules))}
        case g.OptionalRule(inner):
            return {"type": "optional", "content": nested(inner)}
        case g.RepeatRule(inner, separator):
            first = nested(inner)
            more = {"type": "sequence", "elements": [nested(separator), first]}
            return {"type": "sequence", "elements": [first, {"type": "star", "content": more}]}
