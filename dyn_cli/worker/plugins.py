"""Validates what plug-ins return: backends, preprocessors and postprocessors.

msgspec checks a record's types only when it decodes the record. Without these checks, a plug-in's
wrong type would be found by the frontend, and would break the link that carries every request. With
them, it fails only its own request, with a clear error.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeVar

import msgspec

from dyn_cli.core.engine import Engine, EngineInfo, PublishEvents, RankLoad
from dyn_cli.core.errors import ConfigError, EngineError
from dyn_cli.core.features import ENGINE_FIELDS
from dyn_cli.core.processing import Answer, Prompt
from dyn_cli.core.request import Delta, EngineOutput, FinishReason, Request, Sampling
from dyn_cli.processing.parsers.deltas import OutputStream

T = TypeVar("T")


def validate_as(value: object, expected_type: type[T]) -> T:
    """Return a copy of `value` as it would arrive in another process, or raise `TypeError`."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=expected_type)
    except (msgspec.ValidationError, TypeError) as error:
        raise TypeError(f"expected a valid {expected_type.__name__}: {error}") from error


def validate_prompt(value: object) -> Prompt:
    """Validate a preprocessor's result, including its sampling overrides, or raise.

    If a bad override reached the frontend, the error would blame the client's request.
    """
    prompt = validate_as(value, Prompt)
    unknown = prompt.sampling.keys() - set(Sampling.__struct_fields__)
    if unknown:
        raise TypeError(f"Sampling has no field {min(unknown)}")
    msgspec.convert({"max_tokens": 1} | prompt.sampling, Sampling, str_keys=True)
    return prompt


class ValidatingEngine:
    """Wraps an engine, and validates everything that the engine returns."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def info(self) -> EngineInfo:
        """The engine's current info. It is not cached, because warming up may change it."""
        try:
            info = validate_as(self._engine.info, EngineInfo)
        except TypeError as error:
            raise ConfigError(f"The backend's info is wrong: {error}.") from error
        unknown = info.refusals.keys() - set(ENGINE_FIELDS)
        if unknown:
            raise ConfigError(
                f"The backend's EngineInfo.refusals lists {min(unknown)}, but a backend can reject "
                f"only these fields: {', '.join(ENGINE_FIELDS)}."
            )
        return info

    async def generate(self, request: Request) -> AsyncGenerator[EngineOutput, None]:
        async with aclosing(self._engine.generate(request)) as outputs:
            async for output in outputs:
                try:
                    valid_output = validate_as(output, EngineOutput)
                except TypeError as error:
                    raise EngineError(f"The backend's output is wrong: {error}.") from error
                yield valid_output

    async def run(self, publish: PublishEvents) -> None:
        await self._engine.run(publish)

    def load(self) -> list[RankLoad]:
        loads = [validate_as(load, RankLoad) for load in self._engine.load()]
        if len(loads) != self._engine.info.dp_size:
            raise TypeError("load() must return one RankLoad for each data-parallel rank")
        return loads

    def close(self) -> None:
        self._engine.close()


class ValidatingOutputStream(OutputStream):
    """Wraps a plug-in's `Answer`, validates its deltas, and fills in what it may leave out."""

    def __init__(self, stream: Answer) -> None:
        self._stream = stream
        self._named_calls: set[int] = set()

    def push_ordered(self, token_ids: list[int], finish: FinishReason | None) -> list[Delta]:
        delta = validate_as(self._stream.push(token_ids, finish), Delta)
        self._named_calls.update(call.index for call in delta.tool_calls if call.name)
        if not self._named_calls.issuperset(call.index for call in delta.tool_calls):
            raise TypeError("a call's first ToolCallDelta needs a name")
        delta.token_ids = delta.token_ids or token_ids  # The frontend counts usage from these.
        delta.finish = delta.finish or finish
        return [delta]
