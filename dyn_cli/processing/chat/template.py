"""Runs Jinja chat templates in a sandbox, with the same filters and functions as transformers."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Filter, Getattr, List, Node, Scope, Template
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer

from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.processing.chat.loop_cache import LoopCache
from dyn_cli.processing.chat.loop_rewriter import CACHE_VARIABLE, rewrite_loops
from dyn_cli.processing.chat.sandbox import (
    LIST_METHODS,
    ChatTemplateSandbox,
    LocalList,
    TemplateRejection,
    raise_exception,
)


class _GenerationTag(Extension):
    """The `{% generation %}` tag, which marks tokens for training. It just renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it this way)

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _LocalListRewriter(NodeTransformer):
    """Makes each list literal of a template a `LocalList`."""

    def visit_List(self, node: List) -> Node:
        return Filter(
            self.generic_visit(node), "local_list", [], [], None, None, lineno=node.lineno
        )


def _tojson(value: Any, ensure_ascii: bool = False, indent: int | None = None, **style: Any) -> str:
    """Replace Jinja's `tojson`, which sorts keys and escapes HTML, unlike models' training data."""
    if isinstance(value, Iterator):  # Filters such as `map` are lazy in Jinja.
        value = list(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **style)


_ENVIRONMENT = ChatTemplateSandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
)
_ENVIRONMENT.filters["local_list"] = LocalList
_ENVIRONMENT.filters["tojson"] = _tojson
_ENVIRONMENT.globals["raise_exception"] = raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


def compile_template(source: str) -> Callable[[Mapping[str, Any]], str]:
    """Compile a template, or raise `ConfigError`. A failed render raises `InvalidRequest`.

    With a `LoopCache` under `CACHE_VARIABLE`, a render reuses the loops of earlier ones.
    """
    try:
        template = _ENVIRONMENT.from_string(_parse(source))
    except jinja2.TemplateSyntaxError as error:
        problem = str(error.message).rstrip(".")
        raise ConfigError(
            f"the chat template has an error on line {error.lineno}: {problem}"
        ) from error

    @cache
    def compile_with_cached_loops() -> jinja2.Template | None:
        tree = _parse(source)
        is_rewritten = rewrite_loops(tree, hashlib.sha256(source.encode()).hexdigest())
        with suppress(SyntaxError, RecursionError):  # Python limits how deep blocks can nest.
            return _ENVIRONMENT.from_string(tree) if is_rewritten else None
        return None

    def render(variables: Mapping[str, Any]) -> str:
        chosen, loop_cache = None, variables.get(CACHE_VARIABLE)
        if isinstance(loop_cache, LoopCache):
            chosen = compile_with_cached_loops()
            # Only rewritten code may reach the cache.
            variables = {**variables, CACHE_VARIABLE: chosen and loop_cache.bind(variables)}
        try:
            text = (chosen or template).render(variables)
            text.encode()  # Reject a lone surrogate, which an escape in JSON arguments can give.
        except TemplateRejection:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InvalidRequest(
                f"The model's chat template cannot render this request: {error}", "messages"
            ) from error
        return text

    return render


def _parse(source: str) -> Template:
    tree = _ENVIRONMENT.parse(source)
    if any(node.attr in LIST_METHODS for node in tree.find_all(Getattr)):
        _LocalListRewriter().visit(tree).set_environment(_ENVIRONMENT)
    return tree
