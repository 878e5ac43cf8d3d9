"""llguidance. It refuses most of what it cannot enforce by itself."""

import json
import re
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from dyn_cli.core import grammar as g
from dyn_cli.core.errors import ConfigError, EngineError, InvalidRequest
from dyn_cli.grammar.protocol import CACHED_GRAMMARS, GrammarLibrary, GrammarVocabulary
from dyn_cli.grammar.schema import Node, nodes, plain_schema

_ANYTHING = "/(?s:.*)/"


def load(vocabulary: GrammarVocabulary, max_whitespace: int) -> GrammarLibrary:
    return _Library(vocabulary, max_whitespace)


class _Library:
    def __init__(self, vocabulary: GrammarVocabulary, max_whitespace: int) -> None:
        source, eos = vocabulary.tokenizer_json(), list(vocabulary.eos_token_ids)
        try:
            self._tokenizer = LLTokenizer(source, vocabulary.size, eos)
        except TypeError:  # old releases, such as TensorRT-LLM's, take one id
            self._tokenizer = LLTokenizer(source, vocabulary.size, eos[0])
        except ValueError as error:
            raise ConfigError(f"it cannot read the tokenizer: {error}") from error
        self._fresh = lru_cache(CACHED_GRAMMARS)(self._compile)
        self._json_options = _whitespace_options(self._tokenizer, max_whitespace)

    def translate(self, rule: g.GrammarRule) -> str:
        lark = _Lark(self._tokenizer, self._json_options)
        return "\n".join([f"start: {lark.expression(rule)}", *lark.definitions])

    def compile(self, source: str) -> "_Matcher":
        return _Matcher(self._fresh(source).deep_copy())

    def _compile(self, source: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(source), log_level=0)
        if problem := matcher.get_error():
            raise InvalidRequest(_without_listing(problem))
        return matcher


class _Matcher:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def fill(self, mask: bytearray) -> None:
        mask[:] = self._matcher.compute_bitmask()[: len(mask)]
        if problem := self._matcher.get_error():  # its mask would end the answer as if whole
            raise EngineError(f"llguidance gave up on this answer: {_without_listing(problem)}.")

    def accept(self, token_id: int) -> bool:
        return self._matcher.consume_token(token_id)

    @property
    def is_finished(self) -> bool:
        return not self._matcher.is_error() and self._matcher.is_accepting()


class _Lark:
    def __init__(self, tokenizer: LLTokenizer, json_options: Node) -> None:
        self._tokenizer = tokenizer
        self._json_options = json_options
        self.definitions: list[str] = []

    def expression(self, rule: g.GrammarRule) -> str:
        match rule:
            case g.JsonConstraint():
                _narrow(schema := plain_schema(rule))
                source = json.dumps(schema | {"x-guidance": self._json_options})
                return self._define("json", f"%json {self._plain(source)}")
            case g.RegexConstraint(pattern):
                return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'  # ASCII \d and \w
            case g.ChoiceConstraint(options):
                return f"({' | '.join(_quoted(self._plain(option)) for option in options)})"
            case g.EbnfConstraint():
                return self._define("grammar", f"%lark {{\n{_as_lark(rule)}\n}}")
            case g.LiteralRule(text):
                return self._markup(text)
            case g.FreeTextRule():
                return self._prose(rule)
            case g.SequenceRule(rules):
                return f"({' '.join(map(self.expression, rules))})"
            case g.AlternativesRule(rules):
                return f"({' | '.join(map(self.expression, rules))})"
            case g.OptionalRule(inner):
                return f"({self.expression(inner)})?"
            case g.RepeatRule(inner, separator):
                item = self._define("item", self.expression(inner))
                return f"{item} ({self.expression(separator)} {item})*"

    def _define(self, kind: str, body: str, attributes: str = "") -> str:
        name = f"{kind}_{len(self.definitions)}"
        self.definitions.append(f"{name}{attributes}: {body}")
        return name

    def _plain(self, text: str) -> str:
        for token in self._special_tokens(text):  # its mask would offer a token that it refuses
            raise InvalidRequest(f"it cannot write the special token {token} as text")
        return text

    def _markup(self, text: str) -> str:
        """No string matches a special token here, so those go by id."""
        if not (special := self._special_tokens(text)):
            return _quoted(text)
        pieces = filter(None, re.split(f"({'|'.join(map(re.escape, special))})", text))
        return " ".join(f"<[{special[p]}]>" if p in special else _quoted(p) for p in pieces)

    def _prose(self, prose: g.FreeTextRule) -> str:
        is_token = prose.until in self._special_tokens(prose.until)
        # Ordinary tokens can spell a special one, and a reader of the text cannot tell them apart.
        excludes = {*prose.excludes, prose.until} if is_token else {*prose.excludes} - {prose.until}
        without = (f" & ~({_ANYTHING} {_quoted(text)} {_ANYTHING})" for text in sorted(excludes))
        text = self._define("TEXT", _ANYTHING + "".join(without))
        if is_token:
            return f"{text} {self._markup(prose.until)}"
        if prose.until:
            return self._define("head", f"{text} {_quoted(prose.until)}", "[lazy]")
        return text

    def _special_tokens(self, text: str) -> dict[str, int]:
        ids = self._tokenizer.tokenize_str(text, parse_special=True)
        return {
            self._tokenizer.decode_str([n]): n for n in ids if self._tokenizer.is_special_token(n)
        }


def _whitespace_options(tokenizer: LLTokenizer, limit: int) -> Node:
    """Return the JSON options with which this release of llguidance bounds white space.

    Newer releases match `whitespace_pattern` once between two JSON tokens. Older ones, such as
    vLLM's 1.7, repeat it without end, so there a space may only follow a comma or colon. The oldest
    take those separators as plain text.
    """

    def accepts(options: Node, text: str) -> bool:
        grammar = f"start: %json {json.dumps({'type': 'array', 'x-guidance': options})}"
        matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0)
        token_ids = tokenizer.tokenize_str(text)
        return bool(matcher.try_consume_tokens(token_ids) == len(token_ids))

    compact: Node = {"whitespace_flexible": False}
    if not limit:
        return compact
    for options in (
        {"whitespace_pattern": rf" |\n[ \t]{{0,{limit - 1}}}"},
        compact | {"item_separator": ", ?", "key_separator": ": ?"},
    ):
        if accepts(options, "[1, 2]") and not accepts(options, "[1,  2]"):
            return options
    return compact | {"item_separator": ", ", "key_separator": ": "}


def _narrow(schema: Node) -> None:
    """Changes a plain schema into one that llguidance enforces whole, or refuses it."""
    for node in nodes(schema):
        # It counts a repeated key twice.
        if node.get("minProperties", 0) > len(set(node.get("required", ()))) + 1:
            raise InvalidRequest("it cannot enforce minProperties")
        # It takes any key that is spelled with \u for an extra one, and models do spell é so.
        if "patternProperties" in node or not "".join(node.get("properties", ())).isascii():
            node["additionalProperties"] = False


def _as_lark(grammar: g.EbnfConstraint) -> str:
    try:
        return grammar.source if grammar.is_lark else gbnf_to_lark(grammar.source)
    except Exception as error:  # the converter raises nothing narrower
        raise InvalidRequest(str(error).strip().partition("\n")[0]) from error


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _without_listing(problem: str) -> str:
    """The positions and lines are those of dyn's grammar, which the client never saw."""
    message = re.split(r"\n\s*(?:\d+ \||<state>)", problem)[0]
    return " ".join(re.sub(r"at \d+\(\d+\): ", "", message).split())[:500].rstrip(".")
