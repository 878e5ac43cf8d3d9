"""Renders a page of `GET /v1/responses/{id}/input_items`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, json

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.protocols.responses.ids import build_item_id
from dyn_cli.frontend.validation import Json
from dyn_cli.ipc.response_store import StoredResponse


class PageQuery(Struct):
    """The query parameters that select a page."""

    after: str | None = None
    before: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def render_input_items(response_id: str, stored: StoredResponse, query: PageQuery) -> Json:
    items = [json.decode(item) for item in stored.items[: stored.num_input_items]]
    ids: set[str] = set()
    for n, item in enumerate(items):
        # A client's own ids may repeat, and a repeated id would make its pagination loop forever.
        if not isinstance(item.get("id"), str) or item["id"] in ids:
            item["id"] = build_item_id(response_id, item["type"], f"in{n}")
        ids.add(item["id"])
    if query.order == "desc":
        items.reverse()
    start = 0 if query.after is None else _find_item(items, query.after, "after") + 1
    end = None if query.before is None else _find_item(items, query.before, "before")
    items = items[start:end]
    page = [_complete_item(item) for item in items[: query.limit]]
    return {
        "object": "list",
        "data": page,
        "first_id": page[0]["id"] if page else None,
        "last_id": page[-1]["id"] if page else None,
        "has_more": len(items) > len(page),
    }


def _find_item(items: list[Json], item_id: str, param: str) -> int:
    for n, item in enumerate(items):
        if item["id"] == item_id:
            return n
    raise InvalidRequest(f"{param} must be the id of one of the response's items.", param)


def _complete_item(item: Json) -> Json:
    """Add the keys that a request's item may leave out, and a listed item must have."""
    item = {"status": "completed"} | item
    match item:
        case {"type": "message", "role": role, "content": content}:
            parts = [{"text": content}] if isinstance(content, str) else content
            return item | {"content": [_complete_part(part, role) for part in parts]}
        case {"type": "reasoning"}:
            return {"summary": []} | item
    return item


def _complete_part(part: Json, role: str) -> Json:
    if "text" not in part:
        return part
    if role == "assistant":
        return {"annotations": [], "logprobs": []} | part | {"type": "output_text"}
    return part | {"type": "input_text"}
