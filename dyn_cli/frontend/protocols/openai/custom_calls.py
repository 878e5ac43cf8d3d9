"""Turns a model's function calls into the `custom` tool calls of a chat completion."""

from collections import defaultdict
from collections.abc import Collection

from msgspec.structs import replace

from dyn_cli.core.request import Delta, ToolCallDelta
from dyn_cli.frontend.protocols.common.custom_tools import CustomInputDecoder


class CustomCalls:
    """The calls of custom tools in all choices of one response."""

    def __init__(self, tool_names: Collection[str]) -> None:
        self._tool_names = tool_names
        self._decoders: defaultdict[int, dict[int, CustomInputDecoder]] = defaultdict(dict)
        """The decoder of each custom call, by its choice and then by its own index."""

    def is_custom(self, choice: int, call: ToolCallDelta) -> bool:
        return call.index in self._decoders[choice]

    def decode(self, choice: int, delta: Delta) -> Delta:
        """Return the delta with each custom call's text input in place of its JSON arguments."""
        decoders, calls = self._decoders[choice], []
        for call in delta.tool_calls:
            if call.name in self._tool_names:
                decoders[call.index] = CustomInputDecoder()
            if call.index in decoders:
                call = replace(call, arguments=decoders[call.index].push(call.arguments))
            calls.append(call)
        if delta.finish:
            rests = ((index, decoder.finish()) for index, decoder in decoders.items())
            calls += [ToolCallDelta(index, None, rest) for index, rest in rests if rest]
        return replace(delta, tool_calls=calls)
