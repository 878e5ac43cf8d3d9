"""Makes up tokens, and takes the time that computing them would."""

import argparse
import asyncio
import math
import re
import struct
import time
import zlib
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec

from dyn_cli import __version__
from dyn_cli.backends.batching.arguments import fit_context, limits_from
from dyn_cli.backends.batching.engine import BatchingEngine
from dyn_cli.backends.batching.kv_offload import Connector
from dyn_cli.backends.batching.scheduler import SampledToken, ScheduledRequest, TokenChunk
from dyn_cli.backends.common.kv_offload import check_prefix_caching, with_cache_identity
from dyn_cli.backends.common.transformers_processing import load_auto_tokenizer
from dyn_cli.backends.common.vocabulary import build_grammar_vocabulary
from dyn_cli.backends.sim.arguments import parse
from dyn_cli.backends.sim.grammar_walker import GrammarWalker, check_script
from dyn_cli.backends.sim.kv import SimCache
from dyn_cli.backends.sim.timing import SimTiming
from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import ConfigError, EngineError, InvalidRequest, MigrationFailed
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import Logprob, Request, Speculation
from dyn_cli.grammar.libraries import GrammarLibraries
from dyn_cli.processing.tokenizer.loading import load_tokenizer

_DEFAULT_CACHE_TOKENS = 2**18
_DEFAULT_CONTEXT = 8192
_HALF = math.log(0.5)
_pack = struct.Struct("I").pack


def start(launch: EngineLaunch) -> BatchingEngine:
    args, vocabulary = parse(launch.args), _vocabulary(launch.card)
    model_limit = launch.card.context_length or _DEFAULT_CONTEXT
    cache_tokens = max(_DEFAULT_CACHE_TOKENS, args.max_model_len or model_limit)
    limits = limits_from(args, -(-cache_tokens // args.block_size))
    info = EngineInfo(
        backend="sim",
        version=__version__,
        dp_size=args.data_parallel_size,
        block_size=limits.block_size,
        blocks_per_rank=limits.num_blocks,
        prefix_caching=limits.prefix_caching,
        cache_events=args.cache_events,
        context_length=fit_context(args.max_model_len, model_limit, limits),
        vocab_size=max(vocabulary.ids.values()) + 1,
        reports_speculation=True,
        takes_backend_options=True,
        grammar_backends=launch.grammar_backends,
        resumes=True,
    )
    launch.announce("loading")
    time.sleep(args.startup_s)
    grammars = GrammarLibraries(build_grammar_vocabulary(launch.card, info.vocab_size))
    caches, tiers = [], []
    if launch.offload:
        check_prefix_caching(args)
        config = Path(launch.card.model_dir, "config.json")
        offload = with_cache_identity(launch, "sim", {}, weights=config).among(info.dp_size)
        caches = [SimCache(limits) for _ in range(info.dp_size)]
        tiers = [Connector(offload, cache, limits.block_size, n) for n, cache in enumerate(caches)]
    model = SimModel(launch.card, vocabulary, grammars, args, caches)
    return BatchingEngine(info, limits, model, tiers)


@dataclass(frozen=True, slots=True)
class _Vocabulary:
    ids: Mapping[str, int]
    encode: Callable[[str], list[int]]


def _vocabulary(card: ModelCard) -> _Vocabulary:
    try:
        ours = load_tokenizer(card)
    except ConfigError:
        theirs = load_auto_tokenizer(card)
        return _Vocabulary(theirs.get_vocab(), partial(theirs.encode, add_special_tokens=False))
    return _Vocabulary(
        ours.get_vocab(), lambda text: ours.encode(text, add_special_tokens=False).ids
    )


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    reply: str | None = None
    tokens_per_step: Annotated[int, msgspec.Meta(ge=1, le=2**20)] = 1


@dataclass(slots=True)
class _Reply:
    script: list[int] | None
    length: int
    tokens_per_step: int
    checksum: int
    """Of every token so far, which is all that the next one depends on."""
    speculation: Speculation = Speculation()  # noqa: RUF009 (frozen)
    steering: GrammarWalker | None = None


class SimModel:
    def __init__(
        self,
        card: ModelCard,
        vocabulary: _Vocabulary,
        grammars: GrammarLibraries,
        args: argparse.Namespace,
        caches: Sequence[SimCache] = (),
    ) -> None:
        self._caches = caches
        self._card = card
        self._grammars = grammars
        self._encode = vocabulary.encode
        self._words = _word_ids(vocabulary.ids)
        self._reply_tokens: int = args.reply_tokens
        self._pace = SimTiming.from_flags(args)
        self._replies: dict[ScheduledRequest, _Reply] = {}

    async def prepare(self, job: ScheduledRequest) -> None:
        request, sampling = job.request, job.request.sampling
        try:
            options = msgspec.json.decode(request.backend_options or b"{}", type=_Options)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"dyn.sim: {error}", "dyn.sim") from error
        script = None
        if options.reply is not None:
            script = self._encode(options.reply)
            length = len(script)
        elif sampling.ignore_eos or request.grammar:
            length = sampling.max_tokens
        else:
            length = max(self._reply_tokens, sampling.min_tokens)
        length = max(length, len(request.generated))  # another engine may have begun the answer
        reply = _Reply(script, length, options.tokens_per_step, _crc(request.token_ids))
        if request.grammar:
            matcher = await self._grammars.matcher(request.grammar)
            if script is None:
                reply.steering = GrammarWalker(
                    matcher, self._grammars, request, self._card, self._encode
                )
            else:
                await asyncio.to_thread(check_script, matcher, script)
        if request.generated and script is None:
            await asyncio.to_thread(self._catch_up, request, reply)
        self._replies[job] = reply

    def forget(self, job: ScheduledRequest) -> None:
        del self._replies[job]

    async def step(self, chunks: Sequence[TokenChunk]) -> list[SampledToken | EngineError | None]:
        await asyncio.sleep(self._pace.step_s(chunks))
        for chunk in chunks:
            if chunk.job.request.sampling.prompt_logprobs is not None and (scored := chunk.scored):
                job, following = chunk.job, slice(scored.start + 1, scored.stop + 1)
                job.prompt_logprobs += self._logprobs(
                    job.token_ids[following], job.request.sampling.prompt_logprobs
                )
        return list(map(self._compute, chunks))

    def close(self) -> None:
        self._replies.clear()

    def _compute(self, chunk: TokenChunk) -> SampledToken | EngineError | None:
        if self._caches and not self._caches[chunk.job.request.dp_rank].compute(chunk):
            return EngineError("The KV cache holds blocks of other tokens.")
        return self._sample(chunk.job) if chunk.samples else None

    def _sample(self, job: ScheduledRequest) -> SampledToken | EngineError:
        reply, start = self._replies[job], job.generated
        end = min(start + reply.tokens_per_step, reply.length, job.request.sampling.max_tokens)
        if reply.script is not None:
            token_ids = reply.script[start:end]
        else:
            try:
                token_ids = self._make_up(job.request, reply, range(start, end))
            except EngineError as error:
                return error
        if drafted := reply.tokens_per_step - 1:
            reply.speculation += Speculation(1, drafted, len(token_ids[1:]))
        logprobs = self._logprobs(token_ids, job.request.sampling.logprobs)
        return SampledToken(
            token_ids, end == reply.length, logprobs, reply.speculation if drafted else None
        )

    def _catch_up(self, request: Request, reply: _Reply) -> None:
        if reply.steering is None:
            reply.checksum = _crc(request.generated, reply.checksum)
        elif self._make_up(request, reply, range(len(request.generated))) != request.generated:
            raise MigrationFailed("sim cannot steer on from another engine's tokens")

    def _make_up(self, request: Request, reply: _Reply, positions: range) -> list[int]:
        token_ids = []
        for position in positions:
            token_id = self._words[reply.checksum % len(self._words)]
            if reply.steering:
                wraps_up = position >= self._reply_tokens
                token_id = reply.steering.next_token(token_id, reply.checksum, wraps_up=wraps_up)
            token_ids.append(token_id)
            reply.checksum = zlib.crc32(_pack(token_id), reply.checksum)
            if reply.steering and token_id in request.sampling.stop_token_ids:
                break
        return token_ids

    def _logprobs(self, token_ids: list[int], alternatives: int | None) -> list[Logprob]:
        """Each token has one chance in two, and each alternative half that of the one before."""
        if alternatives is None:
            return []
        logprobs = []
        for token_id in token_ids:
            ranked = [*dict.fromkeys([token_id, *self._words[:alternatives]])][:alternatives]
            top = [(n, rank * _HALF) for rank, n in enumerate(ranked, 1)]
            logprobs.append(Logprob(token_id, _HALF, top))
        return logprobs


def _crc(token_ids: Sequence[int], earlier: int = 0) -> int:
    return zlib.crc32(array("I", token_ids), earlier)


def _word_ids(vocabulary: Mapping[str, int]) -> list[int]:
    """Tokens that are a word with its leading space, or failing that any run of letters."""
    for pattern in ("[Ġ▁][a-z]{3,}", "[A-Za-z]+"):
        is_word = re.compile(pattern).fullmatch
        if ids := sorted(n for token, n in vocabulary.items() if is_word(token)):
            return ids
    raise ConfigError("The sim backend needs a tokenizer with Latin letters. Pick another model.")
