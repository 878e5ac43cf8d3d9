"""One request's access to the stored responses of its API key."""

import logging
from collections.abc import Sequence

from msgspec import json

from dyn_cli.config.limits import RequestLimits
from dyn_cli.core.errors import (
    InvalidRequest,
    RequestTooLarge,
    ServiceUnavailable,
    UnknownPreviousResponse,
    UnknownResponse,
)
from dyn_cli.core.sizes import format_size
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.protocols.responses.conversation import InputItem
from dyn_cli.frontend.protocols.responses.ids import find_response_id
from dyn_cli.frontend.validation import Json
from dyn_cli.ipc.response_store import (
    MAX_RESPONSE_BYTES,
    DeleteResponse,
    LoadResponse,
    ResponseKey,
    ResponseStoreClient,
    SaveResponse,
    StoredResponse,
)

log = logging.getLogger(__name__)

_MAX_ID_CHARS = 100  # in an error message
_WHY_MISSING = (
    "It may be unfinished, expired or deleted, or it was created with store: false, with another "
    "API key or on another server."
)


class ResponseStorage:
    """Saves, loads and deletes responses on behalf of one HTTP request."""

    def __init__(
        self, store: ResponseStoreClient, http: HttpContext, limits: RequestLimits
    ) -> None:
        self._store = store
        self._http = http
        self._max_body_size = limits.max_body_size
        self._output_items: dict[str, dict[str, Json]] = {}
        """The output items of each response that `input` refers to, by their ids."""

    async def save(self, response: Json, items: Sequence[InputItem]) -> bool:
        """Store a response to `items`, and return whether that worked.

        A failure is only logged, because the client must still get the output.
        """
        stored = await self._http.run_blocking(_encode_response, response, items)
        request = SaveResponse(self._build_key(response["id"]), stored)
        try:
            if stored.size <= MAX_RESPONSE_BYTES and (await self._store.call(request)).succeeded:
                return True
            cause = (
                f"Its conversation has {format_size(stored.size)}, which does not fit in "
                f"--dyn-response-store-size or is over {format_size(MAX_RESPONSE_BYTES)}."
            )
        except ServiceUnavailable as error:
            cause = str(error)
        log.warning("The response to request %s was not stored. %s", self._http.request_id, cause)
        return False

    async def load(self, response_id: str, *, with_items: bool) -> StoredResponse:
        stored = await self._find(response_id, with_items=with_items)
        if stored is None:
            raise UnknownResponse(_describe_missing("Response", response_id))
        return stored

    async def delete(self, response_id: str) -> None:
        reply = await self._store.call(DeleteResponse(self._build_key(response_id)))
        if not reply.succeeded:
            raise UnknownResponse(_describe_missing("Response", response_id))

    async def load_history(self, previous_response_id: str) -> list[InputItem]:
        """Return the whole conversation up to and including the previous response's output."""
        param = "previous_response_id"
        stored = await self._find(previous_response_id, with_items=True)
        if stored is None:
            missing = _describe_missing("Previous response", previous_response_id)
            raise UnknownPreviousResponse(f"{missing} Send the whole conversation as input.", param)
        return await self._http.run_blocking(
            lambda: [InputItem(json.decode(item), param) for item in stored.items]
        )

    async def resolve_references(self, items: Sequence[InputItem]) -> list[InputItem]:
        """Replace each item that stands for a stored output item with that item."""
        resolved, num_bytes = list(items), 0
        for n, (fields, path) in enumerate(items):
            if not _is_reference(fields):
                continue
            found = await self._find_output_item(fields["id"])
            if found is None:
                if fields["type"] == "reasoning":  # the conversation can go on without it
                    continue
                missing = _describe_missing("Output item", fields["id"])
                raise InvalidRequest(f"{missing} Send the item itself as {path}.", path)
            resolved[n] = InputItem(found, path)
            num_bytes += len(json.encode(found))
            if num_bytes > self._max_body_size:
                raise RequestTooLarge(
                    "The items that input refers to are over the limit of "
                    f"{format_size(self._max_body_size)} (--dyn-max-body-size)."
                )
        self._http.add_to_body_size(num_bytes)
        return resolved

    async def _find_output_item(self, item_id: str) -> Json | None:
        response_id = find_response_id(item_id)
        if response_id is None:
            return None
        if response_id not in self._output_items:
            stored = await self._find(response_id, with_items=False)
            output = json.decode(stored.body)["output"] if stored else []
            self._output_items[response_id] = {item["id"]: _trim_output(item) for item in output}
        return self._output_items[response_id].get(item_id)

    async def _find(self, response_id: str, *, with_items: bool) -> StoredResponse | None:
        request = LoadResponse(self._build_key(response_id), with_items)
        stored = (await self._store.call(request)).response
        if stored:
            self._http.add_to_body_size(sum(map(len, stored.items)))
        return stored

    def _build_key(self, response_id: str) -> ResponseKey:
        return ResponseKey(self._http.api_key_index, response_id)


def _is_reference(item: Json) -> bool:
    """Return whether an item has only an id. Some clients strip a reasoning item down to that."""
    if item["type"] == "reasoning":
        is_empty = not (item.get("content") or item.get("encrypted_content"))
    else:
        is_empty = item["type"] == "item_reference"
    return is_empty and isinstance(item.get("id"), str)


def _encode_response(response: Json, items: Sequence[InputItem]) -> StoredResponse:
    conversation = [*(item.fields for item in items), *map(_trim_output, response["output"])]
    return StoredResponse(json.encode(response), list(map(json.encode, conversation)), len(items))


def _trim_output(item: Json) -> Json:
    """Return an output item without the large fields that later turns do not need."""
    if item["type"] == "message":
        return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
    return {key: value for key, value in item.items() if key != "encrypted_content"}


def _describe_missing(what: str, missing_id: str) -> str:
    return f"{what} with id {missing_id[:_MAX_ID_CHARS]!r} not found. {_WHY_MISSING}"
