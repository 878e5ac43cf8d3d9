"""The Jinja sandbox in which chat templates run."""

from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2.runtime import Context, LoopContext, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from dyn_cli.core.errors import InvalidRequest

LIST_METHODS = frozenset(["append", "extend", "insert", "pop", "remove"])

_DICT_ATTRIBUTES = frozenset(dir(dict))
_JSON_TYPES = frozenset([str, int, float, bool, type(None), list, dict])
_HARMLESS_ATTRIBUTES: dict[type, frozenset[str]] = {
    LoopContext: frozenset(["first", "last", "index", "index0", "revindex", "revindex0", "length"]),
    dict: frozenset(["get", "items", "keys", "values"]),
    # `format` and `format_map` can read any attribute, so Jinja must wrap them.
    str: frozenset(name for name in dir(str) if not name.startswith(("_", "format"))),
}


class TemplateRejection(InvalidRequest):
    """The template called `raise_exception`: it works, but rejects this conversation."""


def raise_exception(message: str) -> NoReturn:
    raise TemplateRejection(
        f"The model's chat template rejects this request: {message}", "messages"
    )


class LocalList(list[Any]):
    """A list that a template has made itself, and may therefore modify, unlike the request's."""


class ChatTemplateSandbox(ImmutableSandboxedEnvironment):
    """transformers' sandbox, except that a template may modify its own lists.

    Jinja judges every attribute and call anew, which is most of the time that a long history takes
    to render. The shortcuts here cover only cases that it always allows, and give the same values.
    """

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else Undefined(None, obj, attribute)
        if attribute in _HARMLESS_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, ...)
            if type(value) in _JSON_TYPES:
                return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is BuiltinMethodType and type(function.__self__) in (str, dict):
            kwargs.pop("_loop_vars", None)  # Jinja adds these two, for functions that need them.
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        return super().call(context, function, *args, **kwargs)

    def unsafe_undefined(self, obj: Any, attribute: str) -> Any:
        if isinstance(obj, LocalList) and attribute in LIST_METHODS:
            return getattr(obj, attribute)
        return super().unsafe_undefined(obj, attribute)
