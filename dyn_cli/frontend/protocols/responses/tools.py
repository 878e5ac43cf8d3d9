"""Reads the `tools` and `tool_choice` of a Responses request."""

from collections.abc import Iterator
from typing import NamedTuple

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.protocols.common.chat import (
    HOSTED_TOOL_HINT,
    FunctionTool,
    build_tool_definition,
    build_type_error,
)
from dyn_cli.frontend.protocols.common.constraints import ToolChoice
from dyn_cli.frontend.protocols.common.custom_tools import (
    CUSTOM_TOOL_PARAMETERS,
    describe_custom_tool,
)
from dyn_cli.frontend.protocols.common.fields import FieldValidator
from dyn_cli.frontend.validation import Json

# The types of these tools, and of their calls and results, all begin with one of these words.
_BUILT_IN_TOOLS = (
    *("web_search", "file_search", "tool_search", "code_interpreter", "image_generation"),
    *("mcp", "computer", "shell", "local_shell", "apply_patch", "program"),
)
_CALLABLE_TYPES = dict.fromkeys(("function", "custom"), "a name beside its type")


class DeclaredTool(NamedTuple):
    """A function or custom tool in `tools`, either at the top level or inside a namespace."""

    namespace: str | None
    name: str
    is_custom: bool
    function: FunctionTool
    """The tool as the model sees it, where its name is `namespace.name`."""


def find_built_in_tool(item_type: object) -> str | None:
    """Return the name of OpenAI's built-in tool that a type of tool or item belongs to, if any."""
    return next((name for name in _BUILT_IN_TOOLS if str(item_type).startswith(name)), None)


def read_tools(tools: list[Json], validator: FieldValidator) -> Iterator[DeclaredTool]:
    """Yield the tools that the model can call, with those of each namespace in its place.

    Built-in tools are left out instead of rejected, because Codex offers some by default.
    """
    for n, tool in enumerate(tools):
        path, built_in = f"tools[{n}]", find_built_in_tool(tool.get("type"))
        match tool:
            case {"type": "namespace", "name": str(), "tools": list(members)}:
                for k, member in enumerate(members):
                    yield _read_tool(member, f"{path}.tools[{k}]", tool, validator)
            case _ if built_in:
                problem = f"dyn has no hosted tools, so the model is not offered {built_in}"
                validator.report_unhonored(problem, path)
            case _:
                yield _read_tool(tool, path, None, validator)


def read_tool_choice(given: str | Json, tools: list[DeclaredTool]) -> ToolChoice:
    match given:
        case "none" | "auto" | "required":
            return ToolChoice(given)
        case {"type": "function" | "custom"}:
            return ToolChoice("named", (_resolve_tool(given, "tool_choice", tools),))
        case {
            "type": "allowed_tools",
            "mode": "auto" | "required" as mode,
            "tools": [_, *_] as allowed,
        }:
            names = (
                _resolve_tool(tool, f"tool_choice.tools[{n}]", tools)
                for n, tool in enumerate(allowed)
            )
            return ToolChoice(mode, tuple(names))
        case dict():
            types = {"allowed_tools": "a mode of auto or required, and at least one tool"}
            raise _build_choice_error(given, "tool_choice", _CALLABLE_TYPES | types)
    raise InvalidRequest(
        'tool_choice must be none, auto, required, {"type": "function", "name": "..."} or '
        '{"type": "allowed_tools", "mode": "auto", "tools": [...]}.',
        "tool_choice",
    )


def qualify_name(namespace: object, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _read_tool(
    given: object, path: str, namespace: Json | None, validator: FieldValidator
) -> DeclaredTool:
    match given:
        case {"type": "function", "name": str(name), **fields}:
            description, is_custom = fields.get("description"), False
            parameters, strict = fields.get("parameters"), fields.get("strict")
        case {"type": "custom", "name": str(name), **fields}:
            description, is_custom = describe_custom_tool(fields, path, validator), True
            parameters, strict = CUSTOM_TOOL_PARAMETERS, None
        case _:
            other_types = {} if namespace else {"namespace": "a name and tools"}
            raise build_type_error(given, path, _CALLABLE_TYPES | other_types)
    namespace_name = None
    if namespace:  # chat templates know no namespaces, so its description joins the function's
        texts = filter(None, (namespace.get("description"), description))
        description, namespace_name = "\n".join(map(str, texts)) or None, namespace["name"]
    full_name = qualify_name(namespace_name, name)
    definition = build_tool_definition(full_name, description, parameters, strict)
    function = FunctionTool(full_name, definition, path, f"{path}.parameters")
    return DeclaredTool(namespace_name, name, is_custom, function)


def _resolve_tool(given: object, path: str, tools: list[DeclaredTool]) -> str:
    """Return the model's name for a tool in `tool_choice`.

    The namespace may be left out if only one tool has that name.
    """
    match given:
        case {"type": "function" | "custom", "name": str(name), "namespace": str(namespace)}:
            return qualify_name(namespace, name)
        case {"type": "function" | "custom", "name": str(name)}:
            matches = [tool.function.name for tool in tools if tool.name == name]
            return matches[0] if len(matches) == 1 else name
    raise _build_choice_error(given, path, _CALLABLE_TYPES)


def _build_choice_error(given: object, path: str, expected: dict[str, str]) -> InvalidRequest:
    is_built_in = isinstance(given, dict) and find_built_in_tool(given.get("type"))
    return build_type_error(given, path, expected, HOSTED_TOOL_HINT if is_built_in else "")
