"""Picks a library for each rule, and remembers what each made of it."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import partial

import msgspec

from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import ErrorInfo, InvalidRequest, RequestError
from dyn_cli.core.grammar import Grammar, GrammarBackend, GrammarRule, StructuredOutputs
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.tasks import TaskSet
from dyn_cli.grammar.protocol import EVERY_LIBRARY, MAX_JSON_SPACE
from dyn_cli.worker.jobs import GrammarCompilerJob
from dyn_cli.worker.structured_output.compiler_pool import GrammarCompilerPool, SlowGrammar

_CACHED_VERDICTS = 1024
_CACHED_CHARACTERS = 2**25

_Key = tuple[GrammarBackend, bytes]
_Verdict = str | RequestError


class GrammarCache:
    def __init__(self, card: ModelCard, info: EngineInfo, timeout_s: float, tasks: TaskSet) -> None:
        self._engine = info.backend
        self._tasks = tasks
        whitespace = info.max_json_whitespace
        job = partial(
            GrammarCompilerJob,
            card=card,
            vocab_size=info.vocab_size,
            max_json_whitespace=MAX_JSON_SPACE if whitespace is None else whitespace,
        )
        self._examiners = {
            name: GrammarCompilerPool(job(backend=name), timeout_s, tasks)
            for name in info.grammar_backends
        }
        self._pending: dict[_Key, asyncio.Task[_Verdict]] = {}
        self._verdicts: OrderedDict[_Key, _Verdict] = OrderedDict()
        self._characters = 0

    async def choose(self, rule: GrammarRule, asked: StructuredOutputs) -> Grammar:
        """It depends on nothing but this request."""
        digest = hashlib.blake2b(msgspec.msgpack.encode(rule), digest_size=16).digest()
        refusals: dict[str, list[str]] = {}
        for name in self._candidates(asked):
            verdict = await self._verdict((name, digest), rule)
            if isinstance(verdict, str):
                return Grammar(name, verdict)
            if not isinstance(verdict, InvalidRequest):
                raise ErrorInfo.of(verdict).error()
            if verdict.param == EVERY_LIBRARY:
                raise InvalidRequest(f"{asked.param} cannot be enforced: {verdict}.", asked.param)
            refusals.setdefault(str(verdict), []).append(name)
        reasons = " ".join(_sentences(refusals))
        raise InvalidRequest(f"{asked.param} cannot be enforced. {reasons}", asked.param)

    def _candidates(self, asked: StructuredOutputs) -> Sequence[GrammarBackend]:
        if asked.backend is None:
            return list(self._examiners)
        if asked.backend not in self._examiners:
            raise InvalidRequest(
                f"The request names the grammar backend {asked.backend}, and this {self._engine} "
                f"server has only {' and '.join(self._examiners)}. Name none, or start dyn with "
                f"--dyn-grammar-backend {asked.backend}.",
                "structured_outputs.backend",
            )
        return [asked.backend]

    async def _verdict(self, key: _Key, rule: GrammarRule) -> _Verdict:
        if key in self._verdicts:
            self._verdicts.move_to_end(key)
            return self._verdicts[key]
        if key not in self._pending:
            self._pending[key] = self._tasks.start(self._examine(key, rule))
        return await asyncio.shield(self._pending[key])  # other requests may wait for it too

    async def _examine(self, key: _Key, rule: GrammarRule) -> _Verdict:
        verdict: _Verdict
        try:
            verdict = await self._examiners[key[0]].translate(rule)
        except RequestError as error:
            verdict = error.with_traceback(None)  # its frames hold the rule
        del self._pending[key]
        if isinstance(verdict, str | InvalidRequest) and not isinstance(verdict, SlowGrammar):
            self._remember(key, verdict)
        return verdict

    def _remember(self, key: _Key, verdict: _Verdict) -> None:
        self._verdicts[key] = verdict
        self._characters += len(str(verdict))
        while len(self._verdicts) > _CACHED_VERDICTS or self._characters > _CACHED_CHARACTERS:
            self._characters -= len(str(self._verdicts.popitem(last=False)[1]))


def _sentences(refusals: dict[str, list[str]]) -> Iterator[str]:
    return (f"For {' and '.join(names)}: {reason}." for reason, names in refusals.items())
