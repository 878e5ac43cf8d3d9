"""Runs Jinja chat templates in a sandbox, with the same filters and functions as transformers."""

import json
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Filter, Getattr, List, Node, Scope, Template
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer

from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.processing.chat.sandbox import LIST_METHODS, ChatTemplateSandbox, LocalList


class TemplateRejection(InvalidRequest):
    """The template called `raise_exception`: it works, but rejects this conversation."""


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


def _raise_exception(message: str) -> NoReturn:
    raise TemplateRejection(
        f"The model's chat template rejects this request: {message}", "messages"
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
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


def compile_template(source: str) -> Callable[[Mapping[str, Any]], str]:
    """Compile a template, or raise `ConfigError`. A failed render raises `InvalidRequest`."""
    try:
        template = _ENVIRONMENT.from_string(_parse(source))
    except jinja2.TemplateSyntaxError as error:
        problem = str(error.message).rstrip(".")
        raise ConfigError(
            f"the chat template has an error on line {error.lineno}: {problem}"
        ) from error

    def render(variables: Mapping[str, Any]) -> str:
        try:
            text = template.render(variables)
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
