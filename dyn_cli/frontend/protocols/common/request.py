"""The request fields that every API accepts, and the last step of building a request."""

# ruff: noqa: RUF012  (msgspec copies mutable defaults, and ruff misses inherited structs)

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from dyn_cli.core.grammar import StructuredOutputs
from dyn_cli.core.processing import Chat, Prompt, Text
from dyn_cli.core.request import Decoding, Sampling
from dyn_cli.frontend.protocols.common.constraints import ConstraintFields
from dyn_cli.frontend.serving.request import GenerationRequest, RoutingPin
from dyn_cli.frontend.serving.truncation import PromptTruncation
from dyn_cli.frontend.validation import FieldNames, Json, convert_fields, drop_nulls

SAMPLING_FIELDS = {*Sampling.__struct_fields__} - {"max_tokens", "logprobs", "prompt_logprobs"}
"""The sampling fields that have the same name and meaning in every API."""

ThinkingBudget = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
"""The most tokens that a model may reason for, or -1 for no limit."""

_NO_PIN = RoutingPin()


class CommonFields(ConstraintFields, kw_only=True):
    """The base of every API's body. `SAMPLING_FIELDS` stay JSON until the model is known."""

    model: str | None = None
    stop_in_reasoning: bool | None = None
    skip_special_tokens: bool = True
    thinking_token_budget: ThinkingBudget | None = None
    include_reasoning: bool = True
    cache_salt: Annotated[str, Meta(min_length=1)] | None = None
    dyn: Json = {}
    """`worker` and `dp_rank` pin the request. Any other key has options for that backend."""


def read_sampling(
    fields: Json,
    *,
    max_tokens: int | None,
    logprobs: int | None = None,
    prompt_logprobs: int | None = None,
) -> Json:
    """Return the client's `SAMPLING_FIELDS`, with the three that each API spells differently."""
    sampling = {name: fields[name] for name in fields.keys() & SAMPLING_FIELDS}
    if sampling.get("top_k") == -1:  # vLLM's older value for no limit
        sampling["top_k"] = 0
    if sampling.get("seed") == -1:  # vLLM and llama.cpp take this as no seed
        del sampling["seed"]
    sampling["logprobs"] = logprobs
    if max_tokens is not None:
        sampling["max_tokens"] = max_tokens
    if prompt_logprobs is not None:
        sampling["prompt_logprobs"] = prompt_logprobs
    return sampling


def build_generation_request(
    body: CommonFields,
    *,
    sources: Sequence[Chat | Text | Prompt],
    sampling: Json,
    stop: str | list[str],
    structured_outputs: StructuredOutputs | None,
    field_names: FieldNames,
    n: int = 1,
    include_stop_str_in_output: bool = False,
    parallel_tool_calls: bool = True,
    default_max_tokens: int | None = None,
    clamp_max_tokens: bool = False,
    repeats_logprobs: bool = False,
    shows_each_token: bool = False,
    thinking_budget: int | None = None,
    truncation: PromptTruncation | None = None,
    adapter: str | None = None,
) -> GenerationRequest:
    """Combine the common fields of `body` with what its API has parsed from the others.

    `thinking_budget` is from the API's own field. If vLLM's is set too, the lower one holds.
    """
    budgets = [n for n in (thinking_budget, body.thinking_token_budget) if n is not None and n >= 0]
    options = drop_nulls(body.dyn)
    pin = convert_fields(options, RoutingPin, within="dyn") if options else _NO_PIN
    for name in RoutingPin.__struct_fields__:
        options.pop(name, None)
    return GenerationRequest(
        model=body.model,
        adapter=adapter,
        sources=sources,
        truncation=truncation,
        n=n,
        sampling=sampling,
        default_max_tokens=default_max_tokens,
        clamp_max_tokens=clamp_max_tokens,
        repeats_logprobs=repeats_logprobs,
        shows_each_token=shows_each_token,
        decoding=Decoding(
            stop=(stop,) if isinstance(stop, str) else tuple(stop),
            include_stop_str_in_output=include_stop_str_in_output,
            skip_special_tokens=body.skip_special_tokens,
        ),
        stop_in_reasoning=body.stop_in_reasoning,
        thinking_token_budget=min(budgets) if budgets else None,
        include_reasoning=body.include_reasoning,
        cache_salt=body.cache_salt,
        structured_outputs=structured_outputs,
        parallel_tool_calls=parallel_tool_calls,
        pin=pin,
        backend_options=options,
        field_names=field_names,
    )
