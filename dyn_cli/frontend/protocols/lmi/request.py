"""From the body of an LMI request to that of a completion."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.protocols.common.fields import (
    FieldValidator,
    Json,
    Lacking,
    convert,
    picked,
    without_nulls,
)
from dyn_cli.frontend.protocols.openai.request import EXTRAS

_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "min_length": "min_tokens",
    "stop_sequences": "stop",
    "ignore_eos_token": "ignore_eos",
    "adapter_id": "model",
}
_OUTSIDE = {name: f"{name} beside inputs" for name in ("stream", "model", "adapters")}

_AS_IN_COMPLETIONS = EXTRAS - {"chat_template_kwargs"}
_AS_IN_COMPLETIONS |= {"max_tokens", "stop", "n", "include_stop_str_in_output"}
_LACKING: Lacking = {
    "num_beams": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "early_stopping": (False,),
    "best_of": (1,),
    "bad_sequences": ([],),
    "bad_words": ([],),
    "truncate": (),
    "typical_p": (1,),
    "no_repeat_ngram_size": (0,),
    "watermark": (False,),
    "spaces_between_special_tokens": (True,),
}
# LMI's own, which know nothing of the model's.
_DEFAULTS = {"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1}
DEFAULT_MAX_TOKENS = 30


class Payload(Struct, kw_only=True):
    inputs: str | Annotated[list[str], Meta(min_length=1)]
    parameters: Json = {}
    stream: bool | None = None
    adapters: str | Annotated[list[str], Meta(max_length=1)] = []
    model: str | None = None
    dyn: Json = {}


class _Grammar(Struct):
    type: Literal["json", "json_schema", "regex"]
    value: Any


class Parameters(Struct, kw_only=True):
    do_sample: bool | None = None
    details: bool | None = None
    decoder_input_details: bool = False
    return_full_text: bool = False
    top_n_tokens: int = 0
    logprobs: int = 0
    prompt_logprobs: int | None = None
    grammar: _Grammar | None = None

    @property
    def alternatives(self) -> int:
        return self.top_n_tokens or self.logprobs

    @property
    def prompt_alternatives(self) -> int | None:
        if self.prompt_logprobs is None and self.decoder_input_details:
            return 0
        return self.prompt_logprobs


_KNOWN = {*Parameters.__struct_fields__, *_RENAMED, *_AS_IN_COMPLETIONS}
_INSIDE = {name: f"parameters.{name}" for name in _KNOWN}


def read_payload(fields: Json, screen: FieldValidator) -> Payload:
    screen.check(fields, Payload.__struct_fields__, instead=_INSIDE)
    payload = convert(fields, Payload)
    return replace(payload, parameters=without_nulls(payload.parameters))


def names_as_sent(payload: Payload) -> dict[str, str]:
    """Of a completion's fields."""
    spellings = _RENAMED | {"top_n_tokens": "logprobs", "grammar": "structured_outputs"}
    names = {ours: theirs for theirs, ours in spellings.items() if theirs in payload.parameters}
    return names | {"prompt": "inputs"}


def read_parameters(payload: Payload, screen: FieldValidator) -> Parameters:
    given = payload.parameters
    lacking = {**_LACKING, "best_of": (1, given.get("n", 1))}
    screen.check(given, _KNOWN, lacking, instead=_OUTSIDE | {"response_format": "grammar"})
    parameters = convert(given, Parameters)
    asks_for_details = parameters.alternatives or parameters.prompt_alternatives is not None
    if asks_for_details and parameters.details is False:
        raise InvalidRequest("Logprobs come in the details, so those cannot be off.", "details")
    return parameters


def to_completions(payload: Payload, parameters: Parameters, *, streams: bool) -> Json:
    given = payload.parameters
    fields = picked(given, _AS_IN_COMPLETIONS)
    for theirs, ours in _RENAMED.items():
        if theirs in given and fields.setdefault(ours, given[theirs]) != given[theirs]:
            raise InvalidRequest(f"{theirs} is also given under another name. Keep one.", theirs)
    samples = "temperature" in given if parameters.do_sample is None else parameters.do_sample
    if not samples:
        fields["temperature"] = 0
    if isinstance(seed := fields.get("seed"), str) and seed.isdecimal() and len(seed) < 20:
        fields["seed"] = int(seed)
    if grammar := parameters.grammar:
        fields["structured_outputs"] = {grammar.type.removesuffix("_schema"): grammar.value}
    if streams and (isinstance(payload.inputs, list) or fields.get("n", 1) != 1):
        raise InvalidRequest(
            "A stream takes one string as inputs, and an n of 1. Send stream: false.", "stream"
        )
    if streams and parameters.prompt_alternatives is not None:
        raise InvalidRequest("decoder_input_details cannot be streamed.", "stream")
    adapter = payload.adapters if isinstance(payload.adapters, str) else "".join(payload.adapters)
    outer = {
        "prompt": payload.inputs,
        "model": adapter or payload.model,
        "prompt_logprobs": parameters.prompt_alternatives,
        "dyn": payload.dyn or None,
    }
    return _DEFAULTS | without_nulls(outer) | fields
