"""A small asynchronous client for etcd's JSON gateway, with only the calls that dyn needs."""

import json
import ssl
from base64 import b64decode, b64encode
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx

from dyn_cli.config.cluster import EtcdSettings
from dyn_cli.core.errors import ConfigError, DynError

_CALL_TIMEOUT_S = 3
_WATCH_IDLE_TIMEOUT_S = 60  # a dead connection looks like a quiet one, so watches are renewed

KeyChanges = dict[str, bytes | None]
"""New values by key, without the cluster's prefix. None means that the key was deleted."""


class EtcdError(DynError):
    """A call to etcd has failed."""


class EtcdClient:
    """A client for the keys of one dyn cluster.

    After a failure, the next call goes to the next endpoint and logs in again.
    """

    def __init__(self, settings: EtcdSettings) -> None:
        self._settings = settings
        self._prefix = f"/dyn/{settings.name}/workers/"
        self._failures = 0
        self._token: str | None = None
        # This header makes an etcd member that has lost its leader fail calls, instead of hanging.
        headers = {"grpc-metadata-hasleader": "true"}
        self._http = httpx.AsyncClient(
            headers=headers, verify=_load_tls_context(settings), trust_env=False
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def grant(self, ttl_s: int) -> str:
        """Create a lease, and return its id."""
        return str((await self._call("lease/grant", TTL=ttl_s))["ID"])

    async def renew(self, lease: str) -> bool:
        """Renew a lease. Return False if it has expired, which etcd shows by omitting the TTL."""
        return "TTL" in await self._call("lease/keepalive", ID=lease)

    async def revoke(self, lease: str) -> None:
        """End a lease, which deletes its keys."""
        await self._call("lease/revoke", ID=lease)

    async def put(self, key: str, value: bytes, lease: str) -> None:
        await self._call(
            "kv/put", key=self._encode_key(key), value=b64encode(value).decode(), lease=lease
        )

    async def delete(self, key: str) -> None:
        await self._call("kv/deleterange", key=self._encode_key(key))

    async def list(self) -> tuple[KeyChanges, int]:
        """Return all keys with their values, and the revision at which they were read."""
        found = await self._call("kv/range", **self._build_key_range())
        return dict(map(self._decode_entry, found.get("kvs", ()))), int(found["header"]["revision"])

    async def watch(self, after_revision: int) -> AsyncGenerator[KeyChanges, None]:
        """Yield each change after a revision.

        The generator ends when it might miss a change, such as after a compaction. The caller must
        then call `list` again.
        """
        body = {"create_request": self._build_key_range() | {"start_revision": after_revision + 1}}
        async with self._post("watch", body, _WATCH_IDLE_TIMEOUT_S) as response:
            try:
                async for line in response.aiter_lines():
                    result = _parse_result(line)
                    if result.get("canceled"):
                        return
                    for event in result.get("events", ()):
                        key, value = self._decode_entry(event["kv"])
                        yield {key: None if event.get("type") == "DELETE" else value}
            except httpx.ReadTimeout:
                return

    async def _call(self, route: str, **body: object) -> dict[str, Any]:
        async with self._post(route, body, _CALL_TIMEOUT_S) as response:
            return _parse_result(await response.aread())

    @asynccontextmanager
    async def _post(self, route: str, body: object, read_s: float) -> AsyncIterator[httpx.Response]:
        settings = self._settings
        endpoint = settings.endpoints[self._failures % len(settings.endpoints)]
        try:
            if settings.user and not self._token:
                login = {"name": settings.user, "password": settings.password}
                url = f"{endpoint}/v3/auth/authenticate"
                reply = await self._http.post(url, json=login, timeout=_CALL_TIMEOUT_S)
                self._token = _parse_result(reply.content)["token"]
            async with self._http.stream(
                "POST",
                f"{endpoint}/v3/{route}",
                json=body,
                headers={"authorization": self._token} if self._token else {},
                timeout=httpx.Timeout(_CALL_TIMEOUT_S, read=read_s),
            ) as response:
                yield response
        except (httpx.HTTPError, OSError, EtcdError, KeyError) as error:
            self._failures, self._token = self._failures + 1, None
            raise EtcdError(f"etcd at {endpoint}: {str(error) or type(error).__name__}") from error

    def _encode_key(self, key: str) -> str:
        return b64encode(f"{self._prefix}{key}".encode()).decode()

    def _build_key_range(self) -> dict[str, object]:
        after_slash = f"{self._prefix[:-1]}0"  # "0" is the character after "/"
        return {"key": self._encode_key(""), "range_end": b64encode(after_slash.encode()).decode()}

    def _decode_entry(self, pair: dict[str, str]) -> tuple[str, bytes]:
        key = b64decode(pair["key"]).decode(errors="replace").removeprefix(self._prefix)
        return key, b64decode(pair.get("value", ""))


def _parse_result(data: str | bytes) -> dict[str, Any]:
    try:
        found = json.loads(data)
    except ValueError:
        found = None
    match found:
        case {"error": {"message": message}} | {"message": message} | {"error": message}:
            raise EtcdError(str(message))
        case {"result": dict(result)} | dict(result):
            return result
    raise EtcdError("the response is not from the JSON gateway of etcd 3.4 or later")


def _load_tls_context(settings: EtcdSettings) -> ssl.SSLContext | bool:
    if not settings.endpoints[0].startswith("https:"):
        return False
    try:
        context = ssl.create_default_context(cafile=settings.cafile)
        if settings.certfile:
            context.load_cert_chain(settings.certfile, settings.keyfile, password="")
    except OSError as error:
        raise ConfigError(f"The --dyn-etcd-* files must be readable PEM files: {error}.") from error
    return context
