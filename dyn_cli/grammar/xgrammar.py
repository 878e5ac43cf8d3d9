"""The xgrammar library, whose grammars are written as structural tags.

xgrammar compiles nearly any schema and silently ignores the keywords that it does not implement, so
`xgrammar_schema` decides which schemas it receives.
"""

import json
import re
from functools import lru_cache, partial
from typing import Any

import torch
import xgrammar

from dyn_cli.core import grammar as g
from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.grammar.protocol import MAX_CACHED_GRAMMARS, GrammarMatcher, GrammarVocabulary
from dyn_cli.grammar.schema import normalize_schema
from dyn_cli.grammar.xgrammar_schema import check_regex, restrict_schema

_COMPILER_THREADS = 2


class XgrammarLibrary:
    """The `GrammarLibrary` for xgrammar."""

    def __init__(self, vocabulary: GrammarVocabulary, max_whitespace: int) -> None:
        try:
            tokenizer_info = xgrammar.TokenizerInfo.from_huggingface(
                vocabulary.load_transformers_tokenizer(),
                vocab_size=vocabulary.size,
                stop_token_ids=list(vocabulary.eos_token_ids),
            )
        except (ValueError, RuntimeError) as error:
            raise ConfigError(f"it cannot read the tokenizer: {error}") from error
        self._compiler = xgrammar.GrammarCompiler(
            tokenizer_info, max_threads=_COMPILER_THREADS, cache_enabled=False
        )
        self._max_whitespace = max(max_whitespace, 1)  # xgrammar's limit cannot be 0
        self._compile_cached = lru_cache(MAX_CACHED_GRAMMARS)(self._compile)

    def translate(self, rule: g.GrammarRule) -> str:
        tag = {"type": "structural_tag", "format": _build_format(rule, self._max_whitespace)}
        return json.dumps(tag, ensure_ascii=False)

    def compile(self, source: str) -> GrammarMatcher:
        return XgrammarMatcher(xgrammar.GrammarMatcher(self._compile_cached(source)))

    def _compile(self, source: str) -> Any:
        try:
            return self._compiler.compile_structural_tag(source)
        except (RuntimeError, ValueError) as error:
            # Strip the time and the C++ source location that xgrammar puts before its message.
            message = re.sub(r"\[[\d:]+\] \S+: (Check failed: .*? is false: )?", "", str(error))
            raise InvalidRequest(" ".join(message.split())[:500].rstrip(".")) from error


class XgrammarMatcher:
    """The `GrammarMatcher` for xgrammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def fill_mask(self, mask: bytearray) -> None:
        self._matcher.fill_next_token_bitmask(torch.frombuffer(mask, dtype=torch.int32))

    def accept(self, token_id: int) -> bool:
        return bool(self._matcher.accept_token(token_id))

    @property
    def is_finished(self) -> bool:
        return bool(self._matcher.is_completed())


def _build_format(rule: g.GrammarRule, max_whitespace: int) -> dict[str, Any]:
    """Translate a rule to the `format` object of a structural tag."""
    build = partial(_build_format, max_whitespace=max_whitespace)
    match rule:
        case g.JsonConstraint():
            schema = normalize_schema(rule)
            restrict_schema(schema)
            return {
                "type": "json_schema",
                "json_schema": schema,
                "max_whitespace_cnt": max_whitespace,
            }
        case g.RegexConstraint(""):
            return build(g.LiteralRule(""))
        case g.RegexConstraint(pattern):
            check_regex(pattern)
            return {"type": "regex", "pattern": pattern}
        case g.ChoiceConstraint(options):
            return build(g.AlternativesRule(tuple(map(g.LiteralRule, options))))
        case g.EbnfConstraint(source) if rule.is_lark:
            return {"type": "grammar", "grammar": source, "syntax": "lark"}
        case g.EbnfConstraint(source):
            return {"type": "grammar", "grammar": source}
        case g.LiteralRule(text):
            return {"type": "const_string", "value": text}
        case g.FreeTextRule(excludes, until):
            free = {"type": "any_text", "excludes": [text for text in excludes if text != until]}
            return {"type": "tag", "begin": "", "content": free, "end": until} if until else free
        case g.SequenceRule(rules):
            return {"type": "sequence", "elements": list(map(build, rules))}
        case g.AlternativesRule(rules):
            return {"type": "or", "elements": list(map(build, rules))}
        case g.OptionalRule(inner):
            return {"type": "optional", "content": build(inner)}
        case g.RepeatRule(inner, separator):
            item = build(inner)
            more = {"type": "sequence", "elements": [build(separator), item]}
            return {"type": "sequence", "elements": [item, {"type": "star", "content": more}]}
