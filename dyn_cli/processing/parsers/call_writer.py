"""Writes a parsed tool call to the output, with its arguments as JSON in every format."""

from collections.abc import Mapping, Sequence
from typing import Any

from dyn_cli.processing.parsers.deltas import DeltaBuilder
from dyn_cli.processing.parsers.markup import FUNCTION_NAME
from dyn_cli.processing.parsers.reader import MalformedOutput
from dyn_cli.processing.parsers.values import dump_json, escape_json_string

Schemas = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each offered function's parameters, by the function's name."""


def index_tools(tools: Sequence[Mapping[str, Any]]) -> Schemas:
    return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}


class ToolCallWriter:
    """Writes one tool call to a `DeltaBuilder`, with its arguments as JSON.

    Nothing is emitted before the first `write`, so until then the call can still become content.
    """

    def __init__(self, output: DeltaBuilder, schemas: Schemas, *, has_marker: bool) -> None:
        """`has_marker` says that a marker such as `<tool_call>` announced this call."""
        self._output = output
        self._schemas = schemas
        self._has_marker = has_marker
        self.keys: set[str] = set()
        """The keys that `write_key` has written."""
        self.name = ""
        self.has_begun = False
        """Whether part of the call has been emitted, which cannot be undone."""

    @property
    def schema(self) -> Mapping[str, Any]:
        """The JSON schema of the function's parameters, or {} for an unknown function."""
        return self._schemas.get(self.name, {})

    def set_name(self, name: object) -> None:
        """Set the function's name, or raise `MalformedOutput` if it cannot be one.

        Without a marker, only the name of an offered tool distinguishes a call from ordinary text.
        """
        if not isinstance(name, str):
            raise MalformedOutput
        is_plausible = self._has_marker and name and FUNCTION_NAME.fullmatch(name)
        if not (name in self._schemas or is_plausible):
            raise MalformedOutput
        self.name = name

    def write(self, text: str) -> None:
        """Append raw JSON text to the arguments."""
        if not self.has_begun:
            self.has_begun = True
            self._output.begin_call(self.name)
        self._output.add_arguments(text)

    def write_escaped(self, text: str) -> None:
        """Append text to a JSON string whose opening quote has been written."""
        self.write(escape_json_string(text))

    def write_key(self, key: str) -> None:
        """Begin the next argument, for formats that write arguments one by one."""
        self.write(f"{', ' if self.keys else '{'}{dump_json(key)}: ")
        self.keys.add(key)

    def close_object(self) -> None:
        """End the arguments that `write_key` began."""
        self.write("}" if self.keys else "{}")
