"""The generator of docs/reference/python-api.md, which describes the names in `dyn_cli.api`."""

import ast
import dataclasses
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import msgspec

from dyn_cli import api
from scripts.docs.markdown import format_plain_text, format_table

_INTRODUCTION = """\
# Python API

`dyn_cli.api` has everything that you need to write a [backend](../guides/backends/plugins.md), a
[preprocessor or a postprocessor](../guides/processors.md#writing-your-own):

```python
from dyn_cli import api
```

These names keep working from release to release. Records may gain optional fields, so construct
them with keyword arguments. Every other module of `dyn_cli` is private, and so is any type that
appears below without a section of its own."""


def render() -> Iterator[str]:
    yield _INTRODUCTION
    yield format_table(
        ["Name", "Summary"],
        (
            [f"[`{name}`](#{name.lower()})", _get_docstring(name).partition("\n\n")[0]]
            for name in api.__all__
        ),
    )
    for name in api.__all__:
        value = getattr(api, name)
        yield f"## `{name}`"
        yield _get_docstring(name)
        if inspect.isclass(value):
            yield from _describe_class(value)
        elif inspect.isfunction(value):
            yield f"```python\n{name}{_format_signature(value)}\n```"
        else:
            yield f"```python\n{name} = {_expand_type(value)}\n```"


def _get_docstring(name: str) -> str:
    value = getattr(api, name)
    if inspect.isclass(value) or inspect.isfunction(value):
        return _clean(value.__doc__)
    return _read_assignment_docstrings(_parse_module(_find_defining_module(name))).get(name, "")


def _describe_class(cls: type) -> Iterator[str]:
    fields = _list_defaults(cls)
    if fields:
        hints = typing.get_type_hints(cls)
        (node,) = (n for n in _parse_module(cls.__module__).body if _defines_class(n, cls))
        docstrings = _read_assignment_docstrings(node)
        yield format_table(
            ["Field", "Type", "Default", "Description"],
            (
                [f"`{name}`", f"`{_format_type(hints[name])}`", default, docstrings.get(name, "")]
                for name, default in fields.items()
            ),
        )
    elif inspect.isfunction(cls.__init__) and typing.Protocol not in cls.__bases__:
        constructor = _format_signature(cls.__init__).removesuffix(" -> None")
        yield f"```python\n{cls.__name__}{constructor}\n```"
    methods = list(_list_methods(cls))
    if methods:
        yield format_table(["Method or property", "Description"], methods)


def _list_defaults(cls: type) -> dict[str, str]:
    """Return the formatted default of each field of a record, and nothing for other classes."""
    if issubclass(cls, msgspec.Struct):
        fields, missing = msgspec.structs.fields(cls), msgspec.NODEFAULT
    elif dataclasses.is_dataclass(cls):
        fields, missing = dataclasses.fields(cls), dataclasses.MISSING
    else:
        return {}
    defaults = {}
    for field in fields:
        value = field.default if field.default_factory is missing else field.default_factory()
        if value is missing:
            defaults[field.name] = "required"
        elif callable(value) or isinstance(value, msgspec.Struct):
            defaults[field.name] = "optional"
        else:
            defaults[field.name] = f"`{value!r}`"
    return defaults


def _list_methods(cls: type) -> Iterator[list[str]]:
    for name, member in vars(cls).items():
        if name.startswith("_"):
            continue
        if isinstance(member, property):
            kind = typing.get_type_hints(member.fget)["return"]
            yield [f"`{name}: {_format_type(kind)}`", _clean(member.__doc__)]
        elif inspect.isfunction(member):
            prefix = "async " if inspect.iscoroutinefunction(member) else ""
            yield [f"`{prefix}{name}{_format_signature(member)}`", _clean(member.__doc__)]


def _format_signature(function: Callable[..., Any]) -> str:
    hints = typing.get_type_hints(function)
    parts = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name == "self":
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        parts.append(f"{name}: {_format_type(hints[name])}{default}")
    return f"({', '.join(parts)}) -> {_format_type(hints['return'])}"


def _format_type(kind: Any) -> str:
    """Return the public name of a type if it has one, and otherwise spell the type out."""
    return next((n for n in api.__all__ if getattr(api, n) == kind), None) or _expand_type(kind)


def _expand_type(kind: Any) -> str:
    """Format a type without module names, and in the same way on every Python version."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if kind is None or kind is types.NoneType:
        return "None"
    if kind is Ellipsis:
        return "..."
    if isinstance(kind, list):  # the parameters of a Callable
        return f"[{', '.join(map(_format_type, kind))}]"
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(_format_type, args))
    if origin is not None:
        return f"{_format_type(origin)}[{', '.join(map(_format_type, args))}]"
    return getattr(kind, "__name__", repr(kind))


@cache
def _parse_module(name: str) -> ast.Module:
    return ast.parse(inspect.getsource(sys.modules[name]))


def _find_defining_module(name: str) -> str:
    imports = (n for n in _parse_module(api.__name__).body if isinstance(n, ast.ImportFrom))
    return next(n.module for n in imports if name in (alias.name for alias in n.names))


def _defines_class(node: ast.stmt, cls: type) -> bool:
    return isinstance(node, ast.ClassDef) and node.name == cls.__name__


def _read_assignment_docstrings(scope: ast.Module | ast.ClassDef) -> dict[str, str]:
    """Return the string under each assignment, by the assigned name. Python itself drops these."""
    docstrings = {}
    for statements in pairwise(scope.body):
        match statements:
            case (
                ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]),
                ast.Expr(ast.Constant(str(text))),
            ):
                docstrings[name] = _clean(text)
    return docstrings


def _clean(docstring: str | None) -> str:
    return format_plain_text(inspect.cleandoc(docstring or ""))
