"""The handlers of vLLM's routes for LoRA adapters and its cache, and of SGLang's for weights."""

import asyncio
import hmac
from dataclasses import dataclass
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from dyn_cli.core.errors import (
    ConfigError,
    InvalidApiKey,
    InvalidRequest,
    ServiceUnavailable,
)
from dyn_cli.frontend.http.context import HttpContext
from dyn_cli.frontend.models.registry import ModelRegistry
from dyn_cli.frontend.protocols.common.fields import FieldValidator
from dyn_cli.frontend.validation import convert_fields
from dyn_cli.ipc.admin import (
    AdapterRequest,
    AdminReply,
    AdminRequest,
    AdminResult,
    WeightsRequest,
)
from dyn_cli.ipc.channel import MessageChannel

_Text = Annotated[str, Meta(min_length=1, max_length=4096)]
_UNSUPPORTED = {
    "abort_all_requests": (False,),
    "load_format": ("auto",),
    "is_3d_lora_weight": (False,),
    "pinned": (False,),
}
_RESET_PARAMETERS = {"model", "reset_running_requests", "reset_external"}
_FALSE = ("false", "0", "no", "off")
_WITHOUT_EFFECT = ("load_inplace", "lora_int_id", "flush_cache")  # Versions make them needless.


class UnloadAdapterBody(Struct, kw_only=True):
    """The body of /v1/unload_lora_adapter."""

    lora_name: _Text
    model: str | None = None


class LoadAdapterBody(UnloadAdapterBody, kw_only=True):
    """The body of /v1/load_lora_adapter."""

    lora_path: _Text


class UpdateWeightsBody(Struct):
    """The body of /update_weights_from_disk."""

    model_path: _Text
    weight_version: str | int | None = None
    rolling: bool = False
    model: str | None = None


_Body = TypeVar("_Body", bound=Struct)


@dataclass(frozen=True, slots=True)
class AdminRoutes:
    """The handlers that need `--dyn-admin-key`. An ordinary API key does not open them."""

    key: str | None
    admin_socket: str
    validator: FieldValidator
    registry: ModelRegistry

    async def load_adapter(self, http: HttpContext) -> None:
        body = await self._read_body(http, LoadAdapterBody)
        await self._send(AdapterRequest(body.lora_name, body.lora_path, body.model))
        await http.respond({"success": True, "lora_name": body.lora_name})

    async def unload_adapter(self, http: HttpContext) -> None:
        body = await self._read_body(http, UnloadAdapterBody)
        await self._send(AdapterRequest(body.lora_name, None, body.model))
        await http.respond({"success": True, "lora_name": body.lora_name})

    async def update_weights(self, http: HttpContext) -> None:
        body = await self._read_body(http, UpdateWeightsBody)
        version = None if body.weight_version is None else str(body.weight_version)
        await self._send(WeightsRequest(body.model_path, version, body.rolling, body.model))
        await http.respond({"success": True, "message": "The weights were updated."})

    async def reset_prefix_cache(self, http: HttpContext) -> None:
        """Empty every engine's prefix cache. As in vLLM, `success` is false while one is in use."""
        self._check_key(http)
        query = http.read_query()
        if query.keys() - _RESET_PARAMETERS or await http.has_body():
            raise InvalidRequest(
                "This route takes no body, and only these parameters in its URL: "
                f"{', '.join(sorted(_RESET_PARAMETERS))}."
            )
        models = [self.registry.find(query["model"])] if "model" in query else self.registry.models
        workers = [w for model in models for w in model.workers.values() if w.state == "ready"]
        asked = {name for name, value in query.items() if value.lower() not in _FALSE}
        if "reset_running_requests" in asked:
            raise InvalidRequest(
                "dyn does not preempt requests. Retry when they have finished.",
                "reset_running_requests",
            )
        if "reset_external" in asked and any(load.tiers for w in workers for load in w.engine_load):
            raise InvalidRequest(
                "The host and disk tiers cannot be reset while serving. To miss them, send a new "
                "cache_salt.",
                "reset_external",
            )
        outcomes = await asyncio.gather(*(worker.reset_cache() for worker in workers))
        if "unsupported" in outcomes:
            raise InvalidRequest(
                f"The engine of {workers[outcomes.index('unsupported')].id} cannot reset its "
                "prefix cache. To miss that cache, send a new cache_salt."
            )
        busy = [w.id for w, outcome in zip(workers, outcomes, strict=True) if outcome == "busy"]
        await http.respond({"success": False, "not_reset": busy} if busy else {"success": True})

    async def _read_body(self, http: HttpContext, kind: type[_Body]) -> _Body:
        self._check_key(http)
        fields = await http.read_json()
        self.validator.check(fields, {*kind.__struct_fields__, *_WITHOUT_EFFECT}, _UNSUPPORTED)
        return convert_fields(fields, kind)

    def _check_key(self, http: HttpContext) -> None:
        if not self.key:
            raise InvalidRequest(
                "This route is off. To turn it on, start dyn with --dyn-admin-key."
            )
        offered = http.get_header(b"authorization").partition(" ")[2].strip().encode("latin-1")
        if not hmac.compare_digest(offered, self.key.encode()):
            raise InvalidApiKey(
                "This route needs the key of --dyn-admin-key. Send `Authorization: Bearer KEY`."
            )

    async def _send(self, request: AdminRequest) -> None:
        streams = await asyncio.open_unix_connection(self.admin_socket)
        launcher: MessageChannel[AdminReply, AdminRequest] = MessageChannel(*streams, AdminReply)
        try:
            launcher.send(request)
            while not isinstance(reply := await launcher.receive(), AdminResult):
                pass  # The launcher's log lines are in the server's log already.
        finally:
            await launcher.close()
        if reply.failure:
            is_clients_fault = isinstance(reply.failure.to_error(), ConfigError)
            raise (InvalidRequest if is_clients_fault else ServiceUnavailable)(
                reply.failure.message
            )
