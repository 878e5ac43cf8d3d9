"""The sim backend's model runner, which generates words and sleeps instead of computing.

Each token is chosen by a checksum of all the tokens before it. So, as with greedy decoding, a reply
depends only on its prompt, and is the same after preemption or migration.
"""

import asyncio
import math
import re
import struct
import zlib
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from dyn_cli.backends.batching.engine import ChunkResult
from dyn_cli.backends.batching.scheduler import SampledToken, ScheduledSequence, TokenChunk
from dyn_cli.backends.batching.token_masks import TokenMasks
from dyn_cli.backends.sim.grammar_walker import GrammarWalker, check_scripted_reply
from dyn_cli.backends.sim.kv_cache import SimKvCache
from dyn_cli.backends.sim.reply_script import ReplyScript, TokensPerStep
from dyn_cli.backends.sim.timing import SimTiming
from dyn_cli.core.errors import (
    ConfigError,
    EngineError,
    InvalidRequest,
    MigrationFailed,
)
from dyn_cli.core.media import MediaExpansion, MediaItem
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import Logprob, Request, Speculation
from dyn_cli.core.revision import build_unloaded_adapter_error
from dyn_cli.grammar.libraries import GrammarLibraries
from dyn_cli.processing.parsers.formats import resolve_reasoning_format

_LOG_HALF = math.log(0.5)
_pack_token = struct.Struct("I").pack  # the same bytes as one item of `array("I")`


@dataclass(frozen=True, slots=True)
class SimTokenizer:
    """The parts of the model's tokenizer that sim needs."""

    vocab: Mapping[str, int]
    encode: Callable[[str], list[int]]
    """Encodes text without adding special tokens."""
    decode: Callable[[list[int]], str]
    """Decodes tokens, including the special ones."""


class _SimRequestOptions(msgspec.Struct, forbid_unknown_fields=True):
    """The `dyn.sim` object of a request body."""

    reply: str | None = None
    """The exact text to generate."""
    tokens_per_step: TokensPerStep | None = None
    """A value above 1 simulates speculative decoding."""


@dataclass(slots=True)
class _ReplyState:
    """The runner's state for one sequence."""

    scripted_token_ids: list[int] | None
    """The tokens of the reply, if the request or the reply script dictates it."""
    length: int
    """The number of output tokens after which the reply ends."""
    tokens_per_step: int
    checksum: int
    """The CRC-32 of the prompt and of the output so far, which determines the next token."""
    word_ids: Sequence[int]
    """The tokens that a generated reply is made of."""
    speculation: Speculation = Speculation()  # noqa: RUF009 (frozen)
    walker: GrammarWalker | None = None
    """Set for structured output without a scripted reply."""


class SimModelRunner:
    """A `ModelRunner` without a model."""

    def __init__(
        self,
        *,
        card: ModelCard,
        tokenizer: SimTokenizer,
        grammars: GrammarLibraries,
        timing: SimTiming,
        reply_tokens: int,
        reply_script: ReplyScript | None,
        kv_caches: Sequence[SimKvCache],
        media_tokens: int = 64,
        wake_s: float = 0,
    ) -> None:
        """`kv_caches` has one entry for each rank with KV offload, and is empty without it."""
        self._card = card
        self._encode = tokenizer.encode
        self._decode = tokenizer.decode
        self._word_ids = _find_word_ids(tokenizer.vocab)
        self._grammars = grammars
        self._timing = timing
        self._reply_tokens = reply_tokens
        self._reply_script = reply_script
        self._kv_caches = kv_caches
        self._media_tokens = media_tokens
        self._wake_s = wake_s
        self._weights = ""
        """Stands for the weights and, with an adapter's name, changes every generated reply."""
        self._unloaded_adapters: set[str] = set()
        self._replies: dict[ScheduledSequence, _ReplyState] = {}

    async def expand_media(self, item: MediaItem, placeholder: list[int]) -> MediaExpansion:
        start = len(placeholder) // 2  # Any other tokens are markers around the item.
        tokens = [placeholder[start]] * self._media_tokens
        token_ids = placeholder[:start] + tokens + placeholder[start + 1 :]
        return MediaExpansion(token_ids, start, len(tokens))

    async def load_adapter(self, name: str, path: str) -> None:
        self._unloaded_adapters.discard(name)

    async def unload_adapter(self, name: str) -> None:
        self._unloaded_adapters.add(name)

    async def update_weights(self, path: str) -> None:
        self._weights = "" if path == self._card.model_dir else path

    async def sleep(self) -> None:
        """Do nothing, since sim holds no GPU memory. Its cache stays valid."""

    async def wake(self) -> None:
        await asyncio.sleep(self._wake_s)

    async def add_sequence(self, seq: ScheduledSequence) -> None:
        if seq.request.adapter in self._unloaded_adapters:
            raise build_unloaded_adapter_error()
        if seq.request.media and not self._card.whisper:
            expansions = [
                await self.expand_media(item, list(self._card.media[item.kind].token_ids))
                for item in seq.request.media
            ]
            seq.expand_media(self._card, expansions)
        request = seq.request
        options, origin = _read_options(request), "dyn.sim.reply"
        if self._reply_script and options.reply is None:
            index = await asyncio.to_thread(self._choose_rule, self._reply_script, request)
            if index is not None:
                rule, origin = self._reply_script.rules[index], f"rules[{index}] of --reply-script"
                tokens_per_step = options.tokens_per_step or rule.tokens_per_step
                options = _SimRequestOptions(rule.reply, tokens_per_step)
        reply = self._plan_reply(request, options)
        if request.grammar:
            matcher = await self._grammars.create_matcher(request.grammar)
            if reply.scripted_token_ids is None:
                reply.walker = GrammarWalker(
                    await asyncio.to_thread(TokenMasks, seq, matcher, self._grammars.vocabulary),
                    self._grammars.vocabulary,
                    request,
                    self._card,
                    self._encode,
                    self._reply_tokens,
                )
            else:
                await asyncio.to_thread(
                    check_scripted_reply, matcher, reply.scripted_token_ids, origin
                )
        if request.generated and reply.scripted_token_ids is None:
            await asyncio.to_thread(self._resume_reply, request, reply)
        self._replies[seq] = reply

    def remove_sequence(self, seq: ScheduledSequence) -> None:
        del self._replies[seq]

    async def step(self, chunks: Sequence[TokenChunk]) -> list[ChunkResult]:
        await asyncio.sleep(self._timing.compute_step_s(chunks))
        return list(map(self._compute_chunk, chunks))

    def close(self) -> None:
        self._replies.clear()

    def _choose_rule(self, script: ReplyScript, request: Request) -> int | None:
        tools = request.chat.tools if request.chat else []
        tool_names = {tool["function"]["name"] for tool in tools}
        return script.choose_rule(self._decode(request.token_ids), tool_names)

    def _plan_reply(self, request: Request, options: _SimRequestOptions) -> _ReplyState:
        """Tokenize a scripted reply, and decide how long the reply will be."""
        scripted_token_ids = None
        if options.reply is not None:
            scripted_token_ids = self._encode_reply(options.reply, request.generated)
            length = len(scripted_token_ids)
        elif request.sampling.ignore_eos or request.grammar:
            length = request.sampling.max_tokens
        else:
            length = max(self._reply_tokens, request.sampling.min_tokens)
        # A sequence that migrated from another engine may already be longer than that.
        length = max(length, len(request.generated))
        media = (item.digest for item in request.media)
        digests = "".join([self._weights, request.adapter or "", *media])
        checksum = _compute_checksum(request.token_ids, zlib.crc32(digests.encode()))
        word_ids = self._list_words(request)
        return _ReplyState(
            scripted_token_ids, length, options.tokens_per_step or 1, checksum, word_ids
        )

    def _encode_reply(self, reply: str, generated: list[int]) -> list[int]:
        """Tokenize a scripted reply, without any reasoning that a thinking budget has cut off."""
        token_ids = self._encode(reply)
        reasoning_format = resolve_reasoning_format(self._card)
        if token_ids[: len(generated)] == generated or not reasoning_format:
            return token_ids
        answer = reply.partition(reasoning_format.close)[2]
        written = self._decode(generated).partition(reasoning_format.close)[2]
        if written:  # The budget may have put other whitespace before the answer.
            answer = answer.lstrip().removeprefix(written.lstrip())
        return generated + self._encode(answer)

    def _list_words(self, request: Request) -> Sequence[int]:
        """Return the tokens to choose from, within `allowed_token_ids` and without `bad_words`."""
        word_ids = request.sampling.allowed_token_ids or self._word_ids
        banned = {token_ids[-1] for token_ids in request.bad_words_token_ids}
        if banned:
            word_ids = [token_id for token_id in word_ids if token_id not in banned]
        if not word_ids:
            raise InvalidRequest("bad_words bans all of allowed_token_ids.", "bad_words")
        return word_ids

    def _resume_reply(self, request: Request, reply: _ReplyState) -> None:
        """Advance a migrated sequence's state past the tokens that it has already generated."""
        if reply.walker is None:
            reply.checksum = _compute_checksum(request.generated, reply.checksum)
            return
        # A walker's state depends on its own choices, so it has to make them again.
        for position, token_id in enumerate(request.generated):
            word_id = reply.word_ids[reply.checksum % len(reply.word_ids)]
            if reply.walker.choose_token(word_id, reply.checksum, position) != token_id:
                reply.walker.forget_plans()  # A thinking budget or another engine took over.
            reply.walker.record(token_id)
            try:
                reply.walker.masks.advance_now(token_id)
            except EngineError as error:
                raise MigrationFailed(
                    "the new worker's grammar rejects the tokens generated so far"
                ) from error
            reply.checksum = zlib.crc32(_pack_token(token_id), reply.checksum)

    def _compute_chunk(self, chunk: TokenChunk) -> ChunkResult:
        seq = chunk.seq
        num_top = seq.request.sampling.prompt_logprobs
        if num_top is not None:
            # The logits at each position score the token that follows it.
            scored = [seq.token_ids[position + 1] for position in chunk.logprob_positions]
            seq.prompt_logprobs += self._make_logprobs(scored, num_top)
        if self._kv_caches:
            kv_cache = self._kv_caches[seq.request.dp_rank]
            kv_cache.write_chunk(chunk)
            if not kv_cache.has_valid_prefix(chunk):
                return EngineError("The KV cache returned blocks that belong to another prompt.")
        return self._sample(seq) if chunk.needs_sampling else None

    def _sample(self, seq: ScheduledSequence) -> SampledToken | EngineError:
        reply, sampling, start = self._replies[seq], seq.request.sampling, seq.num_generated
        end = min(start + reply.tokens_per_step, reply.length, sampling.max_tokens)
        if reply.scripted_token_ids is not None:
            token_ids = reply.scripted_token_ids[start:end]
        else:
            try:
                token_ids = self._generate_tokens(seq.request, reply, range(start, end))
            except EngineError as error:
                return error
        speculation = None
        if reply.tokens_per_step > 1:
            # Every token of a step but the first counts as an accepted draft token.
            reply.speculation += Speculation(1, reply.tokens_per_step - 1, len(token_ids[1:]))
            speculation = reply.speculation
        logprobs = self._make_logprobs(token_ids, sampling.logprobs)
        return SampledToken(
            token_ids, start + len(token_ids) >= reply.length, logprobs, speculation
        )

    def _generate_tokens(self, request: Request, reply: _ReplyState, positions: range) -> list[int]:
        """Generate the tokens at these output positions, and advance `reply` past them."""
        token_ids = []
        for position in positions:
            token_id = reply.word_ids[reply.checksum % len(reply.word_ids)]
            if reply.walker:
                token_id = reply.walker.choose_token(token_id, reply.checksum, position)
                reply.walker.record(token_id)
                reply.walker.masks.advance(token_id)
            token_ids.append(token_id)
            reply.checksum = zlib.crc32(_pack_token(token_id), reply.checksum)
            if reply.walker and (
                token_id in request.sampling.stop_token_ids or not reply.walker.masks.is_ready
            ):
                break
        return token_ids

    def _make_logprobs(self, token_ids: list[int], num_top: int | None) -> list[Logprob]:
        """Give each token a probability of 1/2, and its alternatives 1/4, 1/8 and so on."""
        if num_top is None:
            return []

        def rank(ranked: Iterable[int]) -> list[tuple[int, float]]:
            return [(top_id, n * _LOG_HALF) for n, top_id in enumerate(ranked, 1)][:num_top]

        alternatives = self._word_ids[:num_top]
        shared = rank([0, *alternatives])[1:]  # most tokens have the same alternatives
        return [
            Logprob(
                token_id,
                _LOG_HALF,
                rank(dict.fromkeys([token_id, *alternatives]))
                if token_id in alternatives
                else [(token_id, _LOG_HALF), *shared][:num_top],
            )
            for token_id in token_ids
        ]


def _read_options(request: Request) -> _SimRequestOptions:
    try:
        return msgspec.json.decode(request.backend_options or b"{}", type=_SimRequestOptions)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"dyn.sim: {error}", "dyn.sim") from error


def _compute_checksum(token_ids: Sequence[int], previous: int = 0) -> int:
    return zlib.crc32(array("I", token_ids), previous)


def _find_word_ids(vocab: Mapping[str, int]) -> list[int]:
    """Return the tokens that are a word with its leading space, or else all that are letters."""
    for pattern in ("[Ġ▁][a-z]{3,}", "[A-Za-z]+"):  # Ġ and ▁ are how tokenizers write a space
        is_word = re.compile(pattern).fullmatch
        word_ids = sorted(token_id for token, token_id in vocab.items() if is_word(token))
        if word_ids:
            return word_ids
    raise ConfigError("The sim backend needs a tokenizer with Latin letters. Choose another model.")
