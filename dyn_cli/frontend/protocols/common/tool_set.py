"""Keeps track of the tools that a model can call, when a conversation loads some on the way.

Chat templates list the tools at the top of the prompt, so adding one there would miss the prefix
cache for the whole conversation. A tool that is loaded later is therefore defined in the text of
the message that loads it, and the prompt before that message stays the same.
"""

import json
from collections.abc import Iterable

from dyn_cli.frontend.protocols.common.chat import FunctionTool
from dyn_cli.frontend.validation import Json


class ToolSet:
    """A request's tools. Its API's parser applies each change in the conversation's order."""

    def __init__(self, listed: Iterable[FunctionTool], deferred: Iterable[FunctionTool]) -> None:
        """The template lists the `listed` tools. The `deferred` ones wait until they are loaded."""
        self._listed = {tool.name: tool for tool in listed}
        self._known = self._listed | {tool.name: tool for tool in deferred}
        self._available = dict(self._listed)

    @property
    def available(self) -> list[FunctionTool]:
        """The tools that the model may call now, for `build_structured_outputs`."""
        return list(self._available.values())

    @property
    def listed_definitions(self) -> list[Json]:
        """The value for `Chat.tools`."""
        return [tool.definition for tool in self._select_listed().values()]

    @property
    def deferred_definitions(self) -> list[Json]:
        """The value for `Chat.deferred_tools`."""
        listed = self._select_listed()
        others = (tool for name, tool in self._known.items() if tool is not listed.get(name))
        return [tool.definition for tool in others] if listed else []

    def load(self, name: str) -> str:
        """Make a tool available, and return the text that shows it to the model.

        The text is only the name if the model already has the tool, or the request no longer does.
        """
        tool = self._known.get(name)
        if tool is None or self._available.get(name) is tool:
            return name
        self._available[name] = tool
        definition = json.dumps(tool.definition, ensure_ascii=False)
        return f"The tool {name} is now available. Call it like any other tool.\n{definition}"

    def define(self, tool: FunctionTool) -> str:
        """Load a tool whose definition is in the conversation instead of the request's tools."""
        self._known[tool.name] = tool
        return self.load(tool.name)

    def remove(self, name: str) -> str:
        """Withdraw a tool, and return the text that tells the model so."""
        self._available.pop(name, None)
        return f"The tool {name} is no longer available."

    def require(self, name: str) -> None:
        """List a tool that `tool_choice` names, if the conversation has not made it available."""
        if name in self._known and name not in self._available:
            self._listed[name] = self._available[name] = self._known[name]

    def reset(self) -> None:
        """Undo all loading and removal, because the messages that did it have left the prompt."""
        self._available = dict(self._listed)

    def _select_listed(self) -> dict[str, FunctionTool]:
        # A template explains how to write calls only if it has a tool to list.
        return self._listed or self._available
