"""The ids of responses and of their items.

An item's id contains its response's id, so the store needs no index of items.
"""

import re
import secrets

_ITEM_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
}
_OUTPUT_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_\d+")


def generate_response_id() -> str:
    """Return an id that cannot be guessed. Without API keys, nothing else protects a response."""
    return f"resp_{secrets.token_hex(16)}"


def build_item_id(response_id: str, item_type: str, position: int | str) -> str:
    prefix = _ITEM_PREFIXES.get(item_type, "item")
    return f"{prefix}_{response_id.removeprefix('resp_')}_{position}"


def find_response_id(item_id: str) -> str | None:
    """Return the id of the response that has this output item, if dyn made the item's id."""
    match = _OUTPUT_ITEM_ID.fullmatch(item_id)
    return f"resp_{match[1]}" if match else None
