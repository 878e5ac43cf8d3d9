"""Continues a constrained sequence on an engine that can start a grammar only at its beginning.

The engine generates without the grammar, and the worker checks each token with a matcher that it
has brought up to date. A model in the middle of a structure mostly keeps to it. Where it does not,
the worker drops that token and has the engine sample the position again, among the allowed tokens.
For greedy decoding, that gives the same token as the mask would.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from msgspec.structs import replace

from dyn_cli.core.errors import EngineError, MigrationFailed
from dyn_cli.core.request import EngineOutput, Request
from dyn_cli.core.tasks import wait_all
from dyn_cli.grammar.libraries import GrammarLibraries, accept_token, compute_token_mask
from dyn_cli.grammar.protocol import GrammarMatcher
from dyn_cli.worker.handles import EngineHandle
from dyn_cli.worker.migration import build_resumed_request

_MAX_LISTED_TOKENS = 1024  # vLLM's limit for `allowed_token_ids` and for `logit_bias`
_MAX_BANS = 8
_BAN = -100.0


@dataclass(frozen=True, slots=True)
class SequenceResumer:
    """Starts a sequence on the engine, or continues one after any number of its tokens."""

    engine: EngineHandle
    grammars: GrammarLibraries

    def generate(
        self, request: Request, generated: list[int]
    ) -> AsyncGenerator[EngineOutput, None]:
        """Return the outputs that follow `generated`."""
        if not generated:
            return self.engine.generate(request)
        if request.grammar and not self.engine.info.resumes:
            return self._generate_checked(request, list(generated))
        return self.engine.generate(build_resumed_request(request, generated, self.engine.info))

    async def _generate_checked(
        self, request: Request, generated: list[int]
    ) -> AsyncGenerator[EngineOutput, None]:
        info = self.engine.info
        assert request.grammar
        if info.refusals.keys() & {"allowed_token_ids", "logit_bias"}:
            raise MigrationFailed(
                f"the {info.backend} backend cannot start in the middle of a grammar"
            )
        matcher = await self.grammars.create_matcher(request.grammar)
        if not await asyncio.to_thread(all, map(matcher.accept, generated)):
            raise MigrationFailed("the new worker's grammar rejects the tokens generated so far")
        free = replace(request, grammar=None)
        max_generated = (info.max_prompt_tokens or info.context_length) - len(request.token_ids)
        while len(generated) <= max_generated:
            attempt = build_resumed_request(free, generated, info)
            free = replace(free, handoff=b"")  # A handoff serves one request of the engine.
            async with aclosing(self.engine.generate(attempt)) as outputs:
                async for output in outputs:
                    kept = await asyncio.to_thread(self._accept_valid, matcher, output.token_ids)
                    generated += output.token_ids[:kept]
                    if kept < len(output.token_ids):
                        break
                    yield output
                else:
                    return
            if info.needs_handoff:
                raise MigrationFailed(
                    f"a decode worker of the {info.backend} backend cannot enforce a grammar from "
                    "its middle"
                )
            if kept:
                logprobs = output.logprobs and output.logprobs[:kept]
                token_ids = output.token_ids[:kept]
                yield replace(output, token_ids=token_ids, finish=None, logprobs=logprobs)
            if len(generated) <= max_generated:
                attempt = build_resumed_request(free, generated, info)
                output = await self._resample(attempt, matcher, rejected=output.token_ids[kept])
                generated += output.token_ids
                yield replace(output, finish=None)  # the runner applies the stop conditions
        yield EngineOutput([], "length")

    def _accept_valid(self, matcher: GrammarMatcher, token_ids: list[int]) -> int:
        """Advance past the leading tokens that the grammar allows, and return their number."""
        for position, token_id in enumerate(token_ids):
            mask = compute_token_mask(matcher, self.grammars.vocabulary)
            if not int.from_bytes(mask, "little") >> token_id & 1:
                return position
            accept_token(matcher, token_id)
        return len(token_ids)

    async def _resample(
        self, attempt: Request, matcher: GrammarMatcher, *, rejected: int
    ) -> EngineOutput:
        """Generate one token that the grammar allows, and advance the matcher past it."""
        allowed = await asyncio.to_thread(self._list_allowed, attempt, matcher)
        sampling = replace(attempt.sampling, max_tokens=1, min_tokens=0, stop_token_ids=())
        attempt = replace(attempt, sampling=replace(sampling, ignore_eos=True))
        # Where most tokens are allowed, it is cheaper to ban the few that the model tries.
        bias = sampling.logit_bias | {rejected: _BAN}
        for _ in range(_MAX_BANS if len(allowed) > _MAX_LISTED_TOKENS else 0):
            if len(bias) > _MAX_LISTED_TOKENS:
                break
            output = await self._generate_one(attempt, logit_bias=bias)
            if await asyncio.to_thread(self._accept_valid, matcher, output.token_ids):
                return output
            bias = bias | {output.token_ids[0]: _BAN}
        if len(allowed) > _MAX_LISTED_TOKENS:  # Choose from each part, and then among those chosen.
            starts = range(0, len(allowed), _MAX_LISTED_TOKENS)
            parts = (tuple(allowed[start : start + _MAX_LISTED_TOKENS]) for start in starts)
            chosen = await wait_all(
                *(self._generate_one(attempt, allowed_token_ids=p) for p in parts)
            )
            allowed = [output.token_ids[0] for output in chosen]
        output = await self._generate_one(attempt, allowed_token_ids=tuple(allowed))
        if not await asyncio.to_thread(self._accept_valid, matcher, output.token_ids):
            raise EngineError("The engine sampled a token that is not among allowed_token_ids.")
        return output

    def _list_allowed(self, attempt: Request, matcher: GrammarMatcher) -> list[int]:
        """Return the tokens that both the grammar and the request's own settings allow next."""
        mask, sampling = compute_token_mask(matcher, self.grammars.vocabulary), attempt.sampling
        bits = f"{int.from_bytes(mask, 'little'):b}"
        by_grammar = {token_id for token_id, bit in enumerate(reversed(bits)) if bit == "1"}
        allowed = by_grammar.intersection(sampling.allowed_token_ids or by_grammar)
        allowed -= {tokens[0] for tokens in attempt.bad_words_token_ids if len(tokens) == 1}
        if sampling.min_tokens:
            allowed -= {*sampling.stop_token_ids}
        return sorted(allowed or by_grammar)

    async def _generate_one(self, attempt: Request, **limits: object) -> EngineOutput:
        """Generate a token with `limits` as sampling fields, and with a seed of their own."""
        request = replace(attempt, sampling=replace(attempt.sampling, **limits).reseeded(limits))
        async with aclosing(self.engine.generate(request)) as outputs:
            results = [output async for output in outputs if output.token_ids]
        if not results:
            raise EngineError("The engine ended the sequence without a token.")
        return results[0]
