"""Holds others' code to dyn's records.

A wrong type must fail its own request here, and not the connection that carries the others.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeVar

import msgspec

from dyn_cli.core.engine import Engine, EngineInfo, PublishEvents, RankLoad
from dyn_cli.core.errors import ConfigError, EngineError
from dyn_cli.core.features import ENGINE_FIELDS
from dyn_cli.core.request import EngineOutput, Request

Record = TypeVar("Record")


def checked(value: object, kind: type[Record]) -> Record:
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=kind)
    except (msgspec.ValidationError, TypeError) as error:
        raise TypeError(f"expected a valid {kind.__name__}: {error}") from error


class CheckedEngine:
    """Around a plug-in's."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.warm_up = getattr(engine, "warm_up", None)
        self.metrics = getattr(engine, "metrics", None)
        try:
            self.info = checked(engine.info, EngineInfo)
        except TypeError as error:
            raise ConfigError(f"The backend's info is wrong: {error}.") from error
        if unknown := self.info.refusals.keys() - set(ENGINE_FIELDS):
            raise ConfigError(
                f"A backend cannot refuse {min(unknown)}, only {', '.join(ENGINE_FIELDS)}."
            )

    async def generate(self, request: Request) -> AsyncGenerator[EngineOutput, None]:
        async with aclosing(self._engine.generate(request)) as outputs:
            async for output in outputs:
                try:
                    sound = checked(output, EngineOutput)
                except TypeError as error:
                    raise EngineError(f"The backend's output is wrong: {error}.") from error
                yield sound

    async def run(self, publish: PublishEvents) -> None:
        await self._engine.run(publish)

    def load(self) -> list[RankLoad]:
        loads = [checked(load, RankLoad) for load in self._engine.load()]
        if len(loads) != self.info.dp_size:
            raise TypeError("load() must give one RankLoad for each rank")
        return loads

    def close(self) -> None:
        self._engine.close()
