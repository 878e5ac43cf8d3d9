"""Chat templates, run in a sandbox with the helpers that transformers gives them."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from dyn_cli.core.errors import ConfigError, InvalidRequest


class TemplateRefusal(InvalidRequest):
    """The template works, and says that it does not take this conversation."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's tokens for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it this way)

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateRefusal(f"The model's chat template refuses this request: {message}", "messages")


def _tojson(value: Any, ensure_ascii: bool = False, indent: int | None = None, **style: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, and models were trained on neither."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **style)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
)
_ENVIRONMENT.filters["tojson"] = _tojson
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


def compile_template(source: str) -> Callable[[Mapping[str, Any]], str]:
    try:
        template = _ENVIRONMENT.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        problem = str(error.message).rstrip(".")
        raise ConfigError(
            f"the chat template has an error on line {error.lineno}: {problem}"
        ) from error

    def run(variables: Mapping[str, Any]) -> str:
        try:
            text = template.render(variables)
            text.encode()  # an escape in a tool call's arguments can be half a character
        except TemplateRefusal:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequest(
                f"The model's chat template cannot render this request: {error}", "messages"
            ) from error
        return text

    return run
