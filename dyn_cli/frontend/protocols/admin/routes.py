"""The handlers of vLLM's LoRA routes and of SGLang's weight route. The launcher does the work."""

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
_WITHOUT_EFFECT = ("load_inplace", "lora_int_id", "flush_cache")  # Versions make them needless.


class _UnloadBody(Struct, kw_only=True):
    """The body of /v1/unload_lora_adapter."""

    lora_name: _Text
    model: str | None = None


class _LoadBody(_UnloadBody, kw_only=True):
    """The body of /v1/load_lora_adapter."""

    lora_path: _Text


class _WeightsBody(Struct):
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

    async def load_adapter(self, http: HttpContext) -> None:
        body = await self._read_body(http, _LoadBody)
        await self._send(AdapterRequest(body.lora_name, body.lora_path, body.model))
        await http.respond({"success": True, "lora_name": body.lora_name})

    async def unload_adapter(self, http: HttpContext) -> None:
        body = await self._read_body(http, _UnloadBody)
        await self._send(AdapterRequest(body.lora_name, None, body.model))
        await http.respond({"success": True, "lora_name": body.lora_name})

    async def update_weights(self, http: HttpContext) -> None:
        body = await self._read_body(http, _WeightsBody)
        version = None if body.weight_version is None else str(body.weight_version)
        await self._send(WeightsRequest(body.model_path, version, body.rolling, body.model))
        await http.respond({"success": True, "message": "The weights were updated."})

    async def _read_body(self, http: HttpContext, kind: type[_Body]) -> _Body:
        if not self.key:
            raise InvalidRequest(
                "This route is off. To turn it on, start dyn with --dyn-admin-key."
            )
        offered = http.get_header(b"authorization").partition(" ")[2].strip().encode("latin-1")
        if not hmac.compare_digest(offered, self.key.encode()):
            raise InvalidApiKey(
                "This route needs the key of --dyn-admin-key. Send `Authorization: Bearer KEY`."
            )
        fields = await http.read_json()
        self.validator.check(fields, {*kind.__struct_fields__, *_WITHOUT_EFFECT}, _UNSUPPORTED)
        return convert_fields(fields, kind)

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
