"""Chooses a grammar library for each rule, and caches what each library made of the rule."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import msgspec

from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import ErrorInfo, InvalidRequest, RequestError, ServerOverloaded
from dyn_cli.core.grammar import Grammar, GrammarBackend, GrammarRule, StructuredOutputs
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.tasks import TaskSet
from dyn_cli.grammar.protocol import MAX_JSON_WHITESPACE, REJECTED_BY_ALL_LIBRARIES
from dyn_cli.worker.jobs import GrammarCompilerJob
from dyn_cli.worker.structured_output.compiler_pool import GrammarCompilerPool, GrammarTimeout

_MAX_IN_FLIGHT = 1024
_MAX_CACHED_RESULTS = 1024
_MAX_CACHED_CHARACTERS = 2**25

_CacheKey = tuple[GrammarBackend, bytes]
"""A library, and the digest of a rule."""
_CompileResult = str | RequestError
"""The grammar's source in that library's syntax, or the reason why there is none."""


@dataclass(slots=True)
class _Compilation:
    """A grammar that is being compiled, for as long as any request waits for it."""

    task: asyncio.Task[_CompileResult]
    num_waiters: int = 0


class GrammarCache:
    """An LRU cache of compiled and rejected grammars, in front of each library's compiler pool."""

    def __init__(self, card: ModelCard, info: EngineInfo, timeout_s: float, tasks: TaskSet) -> None:
        self._engine_name = info.backend
        self._tasks = tasks
        whitespace = info.max_json_whitespace
        build_job = partial(
            GrammarCompilerJob,
            card=card,
            vocab_size=info.vocab_size,
            max_json_whitespace=MAX_JSON_WHITESPACE if whitespace is None else whitespace,
        )
        self._pools = {
            library: GrammarCompilerPool(build_job(backend=library), timeout_s, tasks)
            for library in info.grammar_backends
        }
        self._in_flight: dict[_CacheKey, _Compilation] = {}
        # This is not a cachetools cache, because the engine's environment may lack that library.
        self._results: OrderedDict[_CacheKey, _CompileResult] = OrderedDict()
        self._cached_characters = 0

    async def compile(self, rule: GrammarRule, structured: StructuredOutputs) -> Grammar:
        """Return the grammar from the first library that can enforce the rule.

        The choice of library depends only on this request, never on earlier ones. If no library
        accepts the rule, raise `InvalidRequest` with each library's reason.
        """
        digest = hashlib.blake2b(msgspec.msgpack.encode(rule), digest_size=16).digest()
        libraries_by_reason: dict[str, list[str]] = {}
        param = structured.param
        for library in self._get_allowed_libraries(structured):
            result = await self._get_or_compile((library, digest), rule)
            if isinstance(result, str):
                return Grammar(library, result)
            if not isinstance(result, InvalidRequest):
                # Raise a copy, because other requests share `result`.
                raise ErrorInfo.from_error(result).to_error()
            if result.param == REJECTED_BY_ALL_LIBRARIES:
                raise InvalidRequest(f"{param} cannot be enforced: {result}.", param)
            libraries_by_reason.setdefault(str(result), []).append(library)
        reasons = " ".join(
            f"For {' and '.join(libraries)}: {reason}."
            for reason, libraries in libraries_by_reason.items()
        )
        raise InvalidRequest(f"{param} cannot be enforced. {reasons}", param)

    def _get_allowed_libraries(self, structured: StructuredOutputs) -> Sequence[GrammarBackend]:
        requested = structured.backend
        if requested is None:
            return list(self._pools)
        if requested not in self._pools:
            raise InvalidRequest(
                f"The request names the grammar backend {requested}, but this {self._engine_name} "
                f"server has only {' and '.join(self._pools)}. Remove the backend from the "
                f"request, or start dyn with --dyn-grammar-backend {requested}.",
                "structured_outputs.backend",
            )
        return [requested]

    async def _get_or_compile(self, key: _CacheKey, rule: GrammarRule) -> _CompileResult:
        if key in self._results:
            self._results.move_to_end(key)
            return self._results[key]
        if key not in self._in_flight:
            if len(self._in_flight) >= _MAX_IN_FLIGHT:
                raise ServerOverloaded(
                    f"The server is overloaded: {_MAX_IN_FLIGHT} grammars are waiting to be "
                    "compiled. Retry shortly."
                )
            self._in_flight[key] = _Compilation(
                self._tasks.start(self._compile_and_store(key, rule))
            )
        compilation = self._in_flight[key]
        compilation.num_waiters += 1
        try:
            return await asyncio.shield(compilation.task)
        finally:
            compilation.num_waiters -= 1
            if not compilation.num_waiters:
                compilation.task.cancel()
                del self._in_flight[key]

    async def _compile_and_store(self, key: _CacheKey, rule: GrammarRule) -> _CompileResult:
        library, _ = key
        result: _CompileResult
        try:
            result = await self._pools[library].compile(rule)
        except RequestError as error:
            result = error.with_traceback(None)  # The traceback would keep the rule in memory.
        # A timeout, or a compiler that failed to start, may not recur, so neither is cached.
        if isinstance(result, str | InvalidRequest) and not isinstance(result, GrammarTimeout):
            self._store(key, result)
        return result

    def _store(self, key: _CacheKey, result: _CompileResult) -> None:
        self._results[key] = result
        self._cached_characters += len(str(result))
        while (
            len(self._results) > _MAX_CACHED_RESULTS
            or self._cached_characters > _MAX_CACHED_CHARACTERS
        ):
            _, evicted = self._results.popitem(last=False)
            self._cached_characters -= len(str(evicted))
