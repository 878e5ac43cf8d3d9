"""The one vocabulary for a single sequence, from the frontend to the engine and back."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from dyn_cli.core.grammar import Grammar, StructuredOutputs

FinishReason = Literal["stop", "length", "tool_calls"]
TokenId = Annotated[int, Meta(ge=0, lt=2**32)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
TopLogprobs = Count
_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How the engine draws tokens. Adapters pass every field, so no engine's default leaks in."""

    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)]
    min_tokens: Count = 0
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Count = 0
    """0 means unrestricted."""
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.0
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] = {}
    stop_token_ids: tuple[TokenId, ...] = ()
    """Includes the model's end-of-sequence ids, unless `ignore_eos`."""
    ignore_eos: bool = False
    logprobs: TopLogprobs | None = None
    """Asks for each generated token's `Logprob`, with this many of the likeliest beside it."""
    prompt_logprobs: TopLogprobs | None = None
    priority: Annotated[int, Meta(gt=-(2**31), lt=2**31)] = 0
    """Of the requests that wait, the lowest goes first."""

    def reseeded(self, label: object) -> "Sampling":
        """With a seed that is unrelated to this one, and to those of its neighbours."""
        if self.seed is None:
            return self
        digest = hashlib.blake2b(f"{self.seed}/{label}".encode(), digest_size=7).digest()
        return replace(self, seed=int.from_bytes(digest))


class Decoding(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How the worker turns tokens into an answer. Engines never look at it."""

    stop: tuple[str, ...] = ()
    include_stop_str_in_output: bool = False
    stop_in_reasoning: bool = False
    skip_special_tokens: bool = True


class ChatContext(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a postprocessor must know of the conversation that it answers."""

    tools: list[dict[str, Any]] = []
    """In OpenAI's shape. With `tool_choice: none` there are none."""
    tool_choice: str | dict[str, Any] = "auto"
    template_kwargs: dict[str, Any] = {}
    """The request's, over the server's."""
    continues: str | None = None
    """The text of the final message, if the answer continues it."""
    reasoning_open: bool | None = None
    """Whether the prompt ends inside a thinking block, if the preprocessor said."""


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One sequence. The frontend has checked that prompt and answer fit the context."""

    id: str
    """For logs. Clients may choose it, so it need not be unique."""
    token_ids: list[int]
    sampling: Sampling
    decoding: Decoding = Decoding()
    chat: ChatContext | None = None
    """None for a plain completion, whose text is not parsed."""
    dp_rank: int = 0
    cache_salt: str | None = None
    adapter: str | None = None
    """One of `EngineInfo.adapters`."""
    backend_options: bytes | None = None
    """JSON that only the backend understands."""
    structured_outputs: StructuredOutputs | None = None
    grammar: Grammar | None = None
    """What the worker makes of `structured_outputs`, for the engine. It covers every token."""
    generated: list[int] = []
    """The start of the answer, from a worker that was lost. Only an engine that `resumes` gets any.

    It goes on as if it had drawn them: they count for the limits, the penalties and the grammar.
    """


class Logprob(Struct, frozen=True, array_like=True):
    """Under the model's own distribution, before temperature and the filters."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]] = []
    """The likeliest ids at this position with their values, best first."""


class Speculation(Struct, frozen=True):
    """Counts of speculative decoding."""

    drafts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def __add__(self, other: "Speculation") -> "Speculation":
        return Speculation(
            self.drafts + other.drafts,
            self.drafted_tokens + other.drafted_tokens,
            self.accepted_tokens + other.accepted_tokens,
        )

    @property
    def mean_acceptance_length(self) -> float:
        """Tokens per verifying step, the model's own one included."""
        return 1 + self.accepted_tokens / (self.drafts or 1)


class EngineOutput(Struct, frozen=True):
    """The tokens that are new since the last output, a final stop token included."""

    token_ids: list[int]
    finish: FinishReason | None = None
    cached_tokens: int = 0
    logprobs: list[Logprob] | None = None
    """If asked for, one for each of `token_ids`."""
    prompt_logprobs: list[Logprob] | None = None
    """If asked for, with the first output: one for each prompt token but the first."""
    speculation: Speculation | None = None
    """The request's counts so far."""


class ToolCallDelta(Struct, array_like=True):
    index: int
    """Counts an answer's calls from 0."""
    name: str | None = None
    """On a call's first delta only."""
    arguments: str = ""
    """The next piece of their JSON."""


class Delta(Struct, array_like=True, omit_defaults=True):
    """A piece of the answer. It carries its token ids even while their text is held back."""

    token_ids: list[int]
    content: str = ""
    finish: FinishReason | None = None
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = []
    stop_string: str | None = None
    """The one that ended the answer."""


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    return Delta(
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        content="".join(delta.content for delta in deltas),
        finish=deltas[-1].finish,
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=join_calls(call for delta in deltas for call in delta.tool_calls),
        stop_string=deltas[-1].stop_string,
    )


def join_calls(pieces: Iterable[ToolCallDelta]) -> list[ToolCallDelta]:
    by_index: dict[int, list[ToolCallDelta]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [
        ToolCallDelta(index, own[0].name, "".join(piece.arguments for piece in own))
        for index, own in by_index.items()
    ]
