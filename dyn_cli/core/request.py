"""The records that describe one sequence on its way from the frontend to the engine and back."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from dyn_cli.core.grammar import Grammar, StructuredOutputs
from dyn_cli.core.media import MediaItem
from dyn_cli.core.model_tasks import PoolingParams

FinishReason = Literal["stop", "length", "tool_calls"]
"""The reason that a sequence ended, with OpenAI's meanings."""
TokenId = Annotated[int, Meta(ge=0, lt=2**32)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
TopLogprobs = Count
_BadWord = Annotated[str, Meta(max_length=1024)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The sampling parameters of a request, which have vLLM's names and meanings.

    An adapter passes every field to its engine, so that no default of the engine takes effect.
    """

    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)]
    min_tokens: Count = 0
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Count = 0
    """The number of likeliest tokens to sample from, or 0 for all of them."""
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.0
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] = {}
    stop_token_ids: tuple[TokenId, ...] = ()
    """The tokens that end the sequence. Unless `ignore_eos` is set, they include the model's own.
    """
    ignore_eos: bool = False
    logprobs: TopLogprobs | None = None
    """The number of top logprobs to return beside each generated token's own, or None for no
    logprobs.
    """
    prompt_logprobs: TopLogprobs | None = None
    """The same as `logprobs`, for the tokens of the prompt."""
    priority: Annotated[int, Meta(gt=-(2**31), lt=2**31)] = 0
    """The scheduling priority. Among waiting requests, the lowest value goes first."""
    allowed_token_ids: Annotated[tuple[TokenId, ...], Meta(min_length=1)] | None = None
    """The only tokens that may be generated, or None for all of them."""
    bad_words: Annotated[tuple[_BadWord, ...], Meta(max_length=128)] = ()
    """The words that may not be generated. `Request.bad_words_token_ids` has their tokens."""

    def reseeded(self, label: object) -> "Sampling":
        """Return a copy whose seed is derived from this seed and `label`.

        The seed is hashed, so that requests with neighbouring seeds do not share derived ones.
        """
        if self.seed is None:
            return self
        digest = hashlib.blake2b(f"{self.seed}/{label}".encode(), digest_size=7).digest()
        return replace(self, seed=int.from_bytes(digest))


class Decoding(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The options with which the worker turns tokens into text. Engines ignore them."""

    stop: tuple[str, ...] = ()
    """The strings that end the sequence."""
    include_stop_str_in_output: bool = False
    """Whether the stop string stays in the text."""
    stop_in_reasoning: bool = False
    """Whether stop strings also apply inside the model's reasoning."""
    skip_special_tokens: bool = True
    """Whether special tokens are left out of the text."""


class ChatContext(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The facts about a conversation that a postprocessor needs to parse the model's output."""

    tools: list[dict[str, Any]] = []
    """The tool definitions in OpenAI's format. The list is empty with `tool_choice: none`."""
    tool_choice: str | dict[str, Any] = "auto"
    """The request's `tool_choice`, in the format of OpenAI's chat API."""
    template_kwargs: dict[str, Any] = {}
    """The chat template's variables: the server's defaults, overridden by the request's."""
    continues: str | None = None
    """The text of the final message, if the model continues that message."""
    reasoning_open: bool | None = None
    """Whether the prompt ends inside a reasoning block, or None if the preprocessor did not say."""


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One sequence to generate. The frontend has checked that prompt and output fit the context."""

    id: str
    """The id for log lines. Clients may choose it, so it need not be unique."""
    token_ids: list[int]
    """The tokens of the prompt."""
    sampling: Sampling
    """The sampling parameters."""
    decoding: Decoding = Decoding()
    """The options for turning the output into text."""
    chat: ChatContext | None = None
    """The conversation's context, or None for a plain completion, whose text is not parsed."""
    dp_rank: int = 0
    """The data-parallel rank that the router chose."""
    cache_salt: str | None = None
    """A string that keeps this request's prefix cache apart from that of requests with another
    salt.
    """
    adapter: str | None = None
    """The LoRA adapter to use, which is one of `EngineInfo.adapters`."""
    backend_options: bytes | None = None
    """Options in JSON that only the backend understands."""
    structured_outputs: StructuredOutputs | None = None
    """The constraints that the client asked for. Engines use `grammar` instead."""
    grammar: Grammar | None = None
    """The grammar that the worker built from `structured_outputs`. It covers every generated token.
    """
    generated: list[int] = []
    """The tokens that another worker generated before the request migrated here.

    Only an engine with `EngineInfo.resumes` receives any. The engine continues as if it had sampled
    them itself: they count towards the length limits, the penalties and the grammar.
    """
    bad_words_token_ids: list[list[int]] = []
    """The token sequences that the worker made of `Sampling.bad_words`.

    The last token of a sequence is banned whenever the output ends with its other tokens.
    """
    thinking_token_budget: int | None = None
    """The most tokens that the model may reason for. The worker enforces it, so engines ignore it.
    """
    media: list[MediaItem] = []
    """The prompt's images, audio and video. `token_ids` has a placeholder for each, unexpanded.

    Only an engine with `EngineInfo.media` receives any. A transcription has one recording of up to
    30 seconds, and no placeholder.
    """
    pooling: PoolingParams | None = None
    """The options of a request that goes to the engine's `pool`, and not to its `generate`."""
    prefills_only: bool = False
    """Whether to compute only the prompt, and return an `EngineOutput.handoff` for its KV.

    Only an engine that sets `EngineInfo.handoff_format` itself gets this, or the next field.
    """
    handoff: bytes = b""
    """A prefill worker's handoff for this very prompt, with which to fetch its KV."""
    trace_headers: dict[str, str] = {}
    """The W3C trace context under which an engine that traces should put its spans."""


class Logprob(Struct, frozen=True, array_like=True):
    """A token's log probability in the model's distribution, before temperature and filters."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]] = []
    """The likeliest token ids at this position with their log probabilities, best first."""


class Speculation(Struct, frozen=True):
    """The counters of speculative decoding."""

    drafts: int = 0
    """The number of steps that verified a draft."""
    drafted_tokens: int = 0
    """The number of tokens that were proposed."""
    accepted_tokens: int = 0
    """The number of proposed tokens that were accepted."""

    def __add__(self, other: "Speculation") -> "Speculation":
        return Speculation(
            self.drafts + other.drafts,
            self.drafted_tokens + other.drafted_tokens,
            self.accepted_tokens + other.accepted_tokens,
        )

    @property
    def mean_acceptance_length(self) -> float:
        """The mean number of tokens per verification step, including the model's own token."""
        return 1 + self.accepted_tokens / (self.drafts or 1)


class EngineOutput(Struct, frozen=True):
    """The part of a sequence that an engine has generated since its last output."""

    token_ids: list[int]
    """The new tokens, including a final stop token."""
    finish: FinishReason | None = None
    """The reason that the sequence ended, or None if it continues."""
    cached_tokens: int = 0
    """The number of prompt tokens that the engine found in its prefix cache."""
    logprobs: list[Logprob] | None = None
    """One entry for each of `token_ids`, if the request asked for logprobs."""
    prompt_logprobs: list[Logprob] | None = None
    """One entry for each prompt token but the first, in the first output, if the request asked."""
    speculation: Speculation | None = None
    """The request's speculative decoding counts so far."""
    handoff: bytes = b""
    """The result of `Request.prefills_only`. It may come before the prefill, or with its end."""


class ToolCallDelta(Struct, array_like=True):
    """A streamed piece of one tool call."""

    index: int
    """The position of the call among the sequence's calls, from 0."""
    name: str | None = None
    """The function's name, which only a call's first delta has."""
    arguments: str = ""
    """The next piece of the arguments' JSON text."""


class Delta(Struct, array_like=True, omit_defaults=True):
    """A streamed piece of a sequence's output, after postprocessing."""

    token_ids: list[int]
    """The tokens that this delta used, even if their text is still held back."""
    content: str = ""
    """The next piece of the response's text."""
    finish: FinishReason | None = None
    """The reason that the sequence ended, or None if it continues."""
    reasoning: str = ""
    """The next piece of the model's reasoning."""
    tool_calls: list[ToolCallDelta] = []
    """The next pieces of tool calls."""
    stop_string: str | None = None
    """The stop string that ended the sequence, if one did."""


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """Return one delta that holds all the output of `deltas`, which must not be empty."""
    return Delta(
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        content="".join(delta.content for delta in deltas),
        finish=deltas[-1].finish,
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=join_calls(call for delta in deltas for call in delta.tool_calls),
        stop_string=deltas[-1].stop_string,
    )


def join_calls(pieces: Iterable[ToolCallDelta]) -> list[ToolCallDelta]:
    """Return one whole tool call for each index that occurs in `pieces`."""
    by_index: dict[int, list[ToolCallDelta]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [
        ToolCallDelta(index, own[0].name, "".join(piece.arguments for piece in own))
        for index, own in by_index.items()
    ]
