"""Parses an LMI request, whose body has `inputs` and `parameters`.

Parsing has two stages, because LMI reports a malformed payload (424) differently from an invalid
parameter (400).
"""

# ruff: noqa: RUF012  (msgspec copies mutable defaults, and ruff misses inherited structs)

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from dyn_cli.config.http import ApiSettings
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.grammar import RegexConstraint
from dyn_cli.core.processing import Text
from dyn_cli.core.request import TopLogprobs
from dyn_cli.frontend.protocols.common.constraints import (
    RequestedFormat,
    build_json_constraint,
    build_structured_outputs,
)
from dyn_cli.frontend.protocols.common.fields import FieldValidator, UnsupportedFields
from dyn_cli.frontend.protocols.common.request import (
    SAMPLING_FIELDS,
    CommonFields,
    build_generation_request,
    read_sampling,
)
from dyn_cli.frontend.serving.request import GenerationRequest
from dyn_cli.frontend.serving.truncation import PromptTruncation
from dyn_cli.frontend.validation import FieldNames, Json, convert_fields, drop_nulls

# LMI's defaults, which override those in the model's generation config.
_DEFAULT_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1}
_DEFAULT_MAX_TOKENS = 30
_MAX_SEED_DIGITS = 19

# LMI's and TGI's names for parameters, each with dyn's name, which is accepted too.
_ALIASES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "min_length": "min_tokens",
    "stop_sequences": "stop",
    "ignore_eos_token": "ignore_eos",
    "adapter_id": "model",
    "truncate": "truncate_prompt_tokens",
}
_UNSUPPORTED: UnsupportedFields = {
    "num_beams": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "early_stopping": (False,),
    "bad_sequences": ([],),
    "typical_p": (1,),
    "no_repeat_ngram_size": (0,),
    "watermark": (False,),
    "spaces_between_special_tokens": (True,),
}


class LmiPayload(Struct, kw_only=True):
    """The top level of the body."""

    inputs: str | Annotated[list[str], Meta(min_length=1)]
    parameters: Json = {}
    stream: bool | None = None
    adapters: str | Annotated[list[str], Meta(max_length=1)] = []
    model: str | None = None
    dyn: Json = {}


class _TgiGrammar(Struct):
    """TGI's `grammar` parameter."""

    type: Literal["json", "json_schema", "regex"]
    value: Any


class _LmiParameters(CommonFields, kw_only=True):
    """The body's `parameters`, after `_ALIASES` have been replaced."""

    max_tokens: int | None = None
    n: Annotated[int, Meta(ge=1)] = 1
    stop: str | list[str] = []
    include_stop_str_in_output: bool = False
    do_sample: bool | None = None
    details: bool | None = None
    decoder_input_details: bool = False
    return_full_text: bool = False
    top_n_tokens: TopLogprobs = 0
    logprobs: TopLogprobs = 0
    prompt_logprobs: TopLogprobs | None = None
    grammar: _TgiGrammar | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class LmiResponseOptions:
    """The form of the response, as the request and the server's settings decide it."""

    inputs: str | list[str]
    stream: bool
    details: bool
    prefill_details: bool
    """Whether the details list the prompt's tokens."""
    return_full_text: bool
    tgi_compat: bool


_KNOWN_PARAMETERS = {*_LmiParameters.__struct_fields__, *SAMPLING_FIELDS, *_ALIASES} - {"model"}
_TOP_LEVEL_REPLACEMENTS = {name: f"parameters.{name}" for name in _KNOWN_PARAMETERS}
_PARAMETER_REPLACEMENTS = {
    **{name: f"{name} beside inputs" for name in ("stream", "model", "adapters")},
    "response_format": "grammar",
}


def read_payload(fields: Json, validator: FieldValidator) -> LmiPayload:
    validator.check(fields, LmiPayload.__struct_fields__, replacements=_TOP_LEVEL_REPLACEMENTS)
    return convert_fields(fields, LmiPayload)


def parse_lmi_request(
    payload: LmiPayload, validator: FieldValidator, settings: ApiSettings
) -> tuple[LmiResponseOptions, GenerationRequest]:
    given, names = _resolve_aliases(drop_nulls(payload.parameters), validator)
    adapter = payload.adapters if isinstance(payload.adapters, str) else "".join(payload.adapters)
    top_level = {"model": adapter or payload.model, "dyn": payload.dyn}
    parameters = convert_fields(top_level | given, _LmiParameters, names)

    top_logprobs = parameters.top_n_tokens or parameters.logprobs
    names["top_logprobs"] = names["logprobs"] = (
        "top_n_tokens" if parameters.top_n_tokens else "logprobs"
    )
    prompt_logprobs = parameters.prompt_logprobs
    if prompt_logprobs is None and parameters.decoder_input_details:
        prompt_logprobs, names["prompt_logprobs"] = 0, "decoder_input_details"

    needs_details = bool(top_logprobs) or prompt_logprobs is not None
    if needs_details and parameters.details is False:
        raise InvalidRequest("Logprobs come in the details, so those cannot be off.", "details")
    default_details = settings.tgi_compat or needs_details
    options = LmiResponseOptions(
        inputs=payload.inputs,
        stream=settings.lmi_formatter != "json" if payload.stream is None else payload.stream,
        details=default_details if parameters.details is None else parameters.details,
        prefill_details=prompt_logprobs is not None,
        return_full_text=parameters.return_full_text,
        tgi_compat=settings.tgi_compat,
    )
    _check_can_stream(options, parameters.n, names)

    inputs = [payload.inputs] if isinstance(payload.inputs, str) else payload.inputs
    length = parameters.truncate_prompt_tokens
    return options, build_generation_request(
        parameters,
        sources=[Text(text) for text in inputs],
        sampling=read_sampling(
            _apply_sampling_defaults(given, parameters.do_sample),
            max_tokens=parameters.max_tokens,
            logprobs=top_logprobs or None,
            prompt_logprobs=prompt_logprobs,
        ),
        stop=parameters.stop,
        structured_outputs=build_structured_outputs(parameters, _read_grammar(parameters.grammar)),
        field_names=names,
        repeats_logprobs=True,
        shows_each_token=True,
        n=parameters.n,
        include_stop_str_in_output=parameters.include_stop_str_in_output,
        default_max_tokens=_DEFAULT_MAX_TOKENS,
        truncation=None if length is None else PromptTruncation(length),
    )


def _resolve_aliases(given: Json, validator: FieldValidator) -> tuple[Json, FieldNames]:
    """Check the parameters' names. Return the parameters under dyn's names, and the client's."""
    unsupported = {**_UNSUPPORTED, "best_of": (1, given.get("n", 1))}
    validator.check(given, _KNOWN_PARAMETERS, unsupported, replacements=_PARAMETER_REPLACEMENTS)
    resolved, names = dict(given), FieldNames(prompt="inputs")
    for alias, name in _ALIASES.items():
        if alias not in given:
            continue
        if resolved.setdefault(name, given[alias]) != given[alias]:
            raise InvalidRequest(
                f"{alias} and {names[name]} are the same parameter, and differ. Keep one.", alias
            )
        names[name] = alias
    return resolved, names


def _apply_sampling_defaults(given: Json, do_sample: bool | None) -> Json:
    """Add LMI's defaults. Decoding is greedy unless `do_sample` or a temperature is given."""
    sampling = _DEFAULT_SAMPLING | given
    if not ("temperature" in given if do_sample is None else do_sample):
        sampling["temperature"] = 0
    seed = given.get("seed")
    if isinstance(seed, str) and seed.isdecimal() and len(seed) <= _MAX_SEED_DIGITS:
        sampling["seed"] = int(seed)
    return sampling


def _check_can_stream(options: LmiResponseOptions, n: int, names: FieldNames) -> None:
    if options.stream and (isinstance(options.inputs, list) or n != 1):
        raise InvalidRequest(
            "A stream takes one string as inputs, and an n of 1. Send stream: false.", "stream"
        )
    if options.stream and options.prefill_details:
        raise InvalidRequest(
            f"{names['prompt_logprobs']} cannot be streamed. Send stream: false.", "stream"
        )


def _read_grammar(grammar: _TgiGrammar | None) -> RequestedFormat | None:
    if grammar is None or grammar.value is None:
        return None
    if grammar.type == "regex":
        pattern = convert_fields(grammar.value, str, within="grammar.value")
        return RequestedFormat("grammar", RegexConstraint(pattern))
    if not isinstance(grammar.value, dict | bool | str):
        raise InvalidRequest("grammar.value must be a JSON schema.", "grammar.value")
    return RequestedFormat("grammar", build_json_constraint(grammar.value, "grammar.value"))
