"""Reads the `tools` of a Messages request."""

import json
import re
from collections.abc import Sequence

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.protocols.common.chat import (
    FunctionTool,
    build_tool_definition,
    build_type_error,
    check_tools,
)
from dyn_cli.frontend.protocols.common.constraints import ToolChoice
from dyn_cli.frontend.protocols.common.fields import FieldValidator, UnsupportedFields
from dyn_cli.frontend.protocols.common.tool_set import ToolSet
from dyn_cli.frontend.validation import Json, drop_nulls

_UNSUPPORTED: UnsupportedFields = {"allowed_callers": (["direct"],)}
_KNOWN_FIELDS = {
    *("type", "name", "description", "input_schema", "input_examples", "strict"),
    *("defer_loading", "eager_input_streaming", "cache_control"),
}
# The client runs these tools, but only Anthropic's models know their schemas.
_BUILT_IN_CLIENT_TYPE = re.compile(r"(bash|text_editor|computer|browser|memory)(_toolset)?_\d{8}")
_HOSTED_TYPE = re.compile(
    r"(web_search|web_fetch|code_execution|tool_search|advisor|wait|mcp_toolset)(_\w+)?"
)


def read_tools(given: Sequence[Json], choice: ToolChoice, validator: FieldValidator) -> ToolSet:
    """Return the tools that the model gets to see, which is none with a `tool_choice` of none."""
    tools, deferred_names, has_hosted_search = [], set(), False
    for n, fields in enumerate(given):
        tool = read_tool(fields, f"tools[{n}]", validator)
        if tool:
            tools.append(tool)
            if fields.get("defer_loading"):
                deferred_names.add(tool.name)
        elif fields.get("name") in choice.names:
            raise InvalidRequest(
                f"tool_choice names {fields['name']!r}, which is a hosted tool, and dyn runs no "
                "tools itself. Choose a tool that the client runs.",
                "tool_choice",
            )
        else:
            has_hosted_search |= fields["type"].startswith("tool_search")
    if choice.mode == "none":
        return ToolSet(listed=[], deferred=[])
    check_tools(tools)
    if has_hosted_search:  # it is left out, so nothing would ever load the deferred tools
        deferred_names.clear()
    return ToolSet(
        listed=[tool for tool in tools if tool.name not in deferred_names],
        deferred=[tool for tool in tools if tool.name in deferred_names],
    )


def read_tool(given: Json, path: str, validator: FieldValidator) -> FunctionTool | None:
    """Return one tool, or None for a hosted tool, which is left out."""
    tool = {"type": "custom"} | drop_nulls(given)
    match tool:
        case {"type": "custom", "name": str(name), "input_schema": dict(schema)}:
            validator.check(tool, _KNOWN_FIELDS, _UNSUPPORTED, within=path)
            description, examples = tool.get("description"), tool.get("input_examples")
            if examples:
                listed = json.dumps(examples, ensure_ascii=False)
                description = f"{description or ''}\nExamples of its input: {listed}".lstrip()
            definition = build_tool_definition(name, description, schema, tool.get("strict"))
            return FunctionTool(name, definition, path, f"{path}.input_schema")
        case {"type": str(tool_type)} if _BUILT_IN_CLIENT_TYPE.fullmatch(tool_type):
            raise InvalidRequest(
                f"{path} is of type {tool_type!r}, whose schema only Anthropic's models know. "
                "Define it as a custom tool, with a name and an input_schema.",
                path,
            )
        case {"type": str(tool_type)} if _HOSTED_TYPE.fullmatch(tool_type):
            name = _HOSTED_TYPE.sub(r"\1", tool_type)  # without the version, to log it only once
            problem = f"dyn has no hosted tools, so the model is not offered {name}"
            validator.report_unhonored(problem, path)
            return None
    raise build_type_error(tool, path, {"custom": "a name and an input_schema"})
