"""The one vocabulary for a single sequence, from the frontend to the engine and back."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

FinishReason = Literal["stop", "length"]
TokenId = Annotated[int, Meta(ge=0, lt=2**32)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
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


class Decoding(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How the worker turns tokens into an answer. Engines never look at it."""

    stop: tuple[str, ...] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One sequence. The frontend has checked that prompt and answer fit the context."""

    id: str
    """For logs. Clients may choose it, so it need not be unique."""
    token_ids: list[int]
    sampling: Sampling
    decoding: Decoding = Decoding()
    dp_rank: int = 0
    cache_salt: str | None = None
    backend_options: bytes | None = None
    """JSON that only the backend understands."""


class EngineOutput(Struct, frozen=True):
    """The tokens that are new since the last output, a final stop token included."""

    token_ids: list[int]
    finish: FinishReason | None = None
    cached_tokens: int = 0


class Delta(Struct, array_like=True, omit_defaults=True):
    """A piece of the answer. It carries its token ids even while their text is held back."""

    token_ids: list[int]
    content: str = ""
    finish: FinishReason | None = None
