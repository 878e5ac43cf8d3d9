"""The llguidance library, whose grammars are written in a variant of Lark.

llguidance itself rejects most schemas that it cannot enforce, so dyn adds only a few checks.
"""

import json
import re
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from dyn_cli.core import grammar as g
from dyn_cli.core.errors import ConfigError, GrammarFailed, InvalidRequest
from dyn_cli.grammar.protocol import MAX_CACHED_GRAMMARS, GrammarMatcher, GrammarVocabulary
from dyn_cli.grammar.schema import SchemaNode, iter_nodes, normalize_schema

_ANY_TEXT = "/(?s:.*)/"


class LlguidanceLibrary:
    """The `GrammarLibrary` for llguidance."""

    def __init__(self, vocabulary: GrammarVocabulary, max_whitespace: int) -> None:
        tokenizer_json = vocabulary.load_tokenizer_json()
        eos_token_ids = list(vocabulary.eos_token_ids)
        try:
            self._tokenizer = LLTokenizer(tokenizer_json, vocabulary.size, eos_token_ids)
        except TypeError:  # old releases, such as TensorRT-LLM's, take only one id
            self._tokenizer = LLTokenizer(tokenizer_json, vocabulary.size, eos_token_ids[0])
        except ValueError as error:
            raise ConfigError(f"it cannot read the tokenizer: {error}") from error
        self._compile_cached = lru_cache(MAX_CACHED_GRAMMARS)(self._compile)
        self._json_options = _choose_whitespace_options(self._tokenizer, max_whitespace)

    def translate(self, rule: g.GrammarRule) -> str:
        builder = _LarkBuilder(self._tokenizer, self._json_options)
        # `add_end_tokens` relies on the start rule being the first line.
        return "\n".join([f"start: {builder.translate(rule)}", *builder.definitions])

    def compile(self, source: str) -> GrammarMatcher:
        # A matcher has state, so each sequence gets a copy of the cached one.
        return LlguidanceMatcher(self._compile_cached(source).deep_copy())

    def _compile(self, source: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(source), log_level=0)
        error = matcher.get_error()
        if error:
            raise InvalidRequest(_clean_error(error))
        return matcher


class LlguidanceMatcher:
    """The `GrammarMatcher` for llguidance."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def fill_mask(self, mask: bytearray) -> None:
        mask[:] = self._matcher.compute_bitmask()[: len(mask)]
        # After an error, llguidance's mask would end the response as if it were complete.
        error = self._matcher.get_error()
        if error:
            raise GrammarFailed(f"llguidance gave up on this response: {_clean_error(error)}.")

    def accept(self, token_id: int) -> bool:
        return self._matcher.consume_token(token_id)

    @property
    def is_finished(self) -> bool:
        return not self._matcher.is_error() and self._matcher.is_accepting()


class _LarkBuilder:
    """Translates one rule to Lark, and collects the named definitions that it refers to."""

    def __init__(self, tokenizer: LLTokenizer, json_options: SchemaNode) -> None:
        self._tokenizer = tokenizer
        self._json_options = json_options
        self.definitions: list[str] = []

    def translate(self, rule: g.GrammarRule) -> str:
        """Return the Lark expression for a rule."""
        match rule:
            case g.JsonConstraint():
                schema = normalize_schema(rule)
                _restrict_schema(schema)
                source = json.dumps(schema | {"x-guidance": self._json_options})
                self._reject_special_tokens(source)
                return self._define("json", f"%json {source}")
            case g.RegexConstraint(pattern):
                return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'  # ASCII \d and \w
            case g.ChoiceConstraint(options):
                for option in options:
                    self._reject_special_tokens(option)
                return f"({' | '.join(map(_quote, options))})"
            case g.EbnfConstraint():
                return self._define("grammar", f"%lark {{\n{_convert_to_lark(rule)}\n}}")
            case g.LiteralRule(text):
                return self._translate_literal(text)
            case g.FreeTextRule():
                return self._translate_free_text(rule)
            case g.SequenceRule(rules):
                return f"({' '.join(map(self.translate, rules))})"
            case g.AlternativesRule(rules):
                return f"({' | '.join(map(self.translate, rules))})"
            case g.OptionalRule(inner):
                return f"({self.translate(inner)})?"
            case g.RepeatRule(inner, separator):
                item = self._define("item", self.translate(inner))
                return f"{item} ({self.translate(separator)} {item})*"

    def _define(self, prefix: str, body: str, attributes: str = "") -> str:
        """Add a definition and return its name. An uppercase prefix makes it a Lark terminal."""
        name = f"{prefix}_{len(self.definitions)}"
        self.definitions.append(f"{name}{attributes}: {body}")
        return name

    def _reject_special_tokens(self, text: str) -> None:
        """Reject a client's text that spells a special token.

        llguidance's mask would allow that token, and its matcher would then reject it.
        """
        special_tokens = list(self._find_special_tokens(text))
        if special_tokens:
            raise InvalidRequest(f"it cannot write the special token {special_tokens[0]} as text")

    def _translate_literal(self, text: str) -> str:
        """Translate fixed text. Special tokens go by id, because no Lark string matches them."""
        special_ids = self._find_special_tokens(text)
        if not special_ids:
            return _quote(text)
        pieces = filter(None, re.split(f"({'|'.join(map(re.escape, special_ids))})", text))
        return " ".join(
            f"<[{special_ids[piece]}]>" if piece in special_ids else _quote(piece)
            for piece in pieces
        )

    def _translate_free_text(self, rule: g.FreeTextRule) -> str:
        special_tokens = self._find_special_tokens(rule.until)
        special = min(special_tokens, key=rule.until.index, default="")
        lead = rule.until.partition(special)[0] if special else ""
        # Ordinary tokens can spell a special token's text, and the output parser, which reads text,
        # cannot tell the two apart. So the free text must not contain that spelling either.
        excludes = set(rule.excludes) - {rule.until}
        if special:
            excludes.add(rule.until)
        exclusions = (f" & ~({_ANY_TEXT} {_quote(text)} {_ANY_TEXT})" for text in sorted(excludes))
        # The lexer is greedy, so text before the first special token must be part of this lexeme.
        body = f"({_ANY_TEXT} {_quote(lead)})" if lead else _ANY_TEXT
        free_text = self._define("TEXT", body + "".join(exclusions))
        if special:
            return f"{free_text} {self._translate_literal(rule.until.removeprefix(lead))}"
        if rule.until:
            return self._define("head", f"{free_text} {_quote(rule.until)}", "[lazy]")
        return free_text

    def _find_special_tokens(self, text: str) -> dict[str, int]:
        """Return the id of each special token that occurs in `text`, keyed by the token's text."""
        tokenizer = self._tokenizer
        # `parse_special` looks for angle brackets, and so splits a token that has some inside it.
        token_ids = tokenizer.tokenize_str(text, parse_special=True) + tokenizer.tokenize_str(text)
        return {
            tokenizer.decode_str([token_id]): token_id
            for token_id in token_ids
            if tokenizer.is_special_token(token_id)
        }


def _choose_whitespace_options(tokenizer: LLTokenizer, limit: int) -> SchemaNode:
    """Return the JSON options with which this release of llguidance limits whitespace.

    Newer releases match `whitespace_pattern` once between two JSON tokens. Older ones, such as
    vLLM's 1.7, repeat it without end, so there a space may only follow a comma or colon. The oldest
    take those separators as plain text.
    """

    def accepts(options: SchemaNode, text: str) -> bool:
        grammar = f"start: %json {json.dumps({'type': 'array', 'x-guidance': options})}"
        matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0)
        token_ids = tokenizer.tokenize_str(text)
        return bool(matcher.try_consume_tokens(token_ids) == len(token_ids))

    compact: SchemaNode = {"whitespace_flexible": False}
    if not limit:
        return compact
    for options in (
        {"whitespace_pattern": rf" |\n[ \t]{{0,{limit - 1}}}"},
        compact | {"item_separator": ", ?", "key_separator": ": ?"},
    ):
        if accepts(options, "[1, 2]") and not accepts(options, "[1,  2]"):
            return options
    return compact | {"item_separator": ", ", "key_separator": ": "}


def _restrict_schema(schema: SchemaNode) -> None:
    """Tighten a normalized schema in place until llguidance enforces all of it, or reject it."""
    for node in iter_nodes(schema):
        # llguidance counts a repeated key twice, so it can be sure of only one optional key.
        if node.get("minProperties", 0) > len(set(node.get("required", ()))) + 1:
            raise InvalidRequest("it cannot enforce minProperties")
        # llguidance treats any key spelled with a \u escape as an additional property, which evades
        # that key's own schema. Models do spell characters such as é that way.
        if "patternProperties" in node or not "".join(node.get("properties", ())).isascii():
            node["additionalProperties"] = False


def _convert_to_lark(grammar: g.EbnfConstraint) -> str:
    try:
        return grammar.source if grammar.is_lark else gbnf_to_lark(grammar.source)
    except Exception as error:  # the converter raises no narrower type
        raise InvalidRequest(str(error).strip().partition("\n")[0]) from error


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _clean_error(error: str) -> str:
    """Strip an error's positions and listing, which refer to a grammar that dyn generated."""
    message = re.split(r"\n\s*(?:\d+ \||<state>)", error)[0]
    return " ".join(re.sub(r"at \d+\(\d+\): ", "", message).split())[:500].rstrip(".")
