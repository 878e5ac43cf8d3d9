"""Reads the `options` and `keep_alive` of Ollama's requests. Each is supported or rejected."""

import re
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.models.registry import ServedModel
from dyn_cli.frontend.protocols.common.fields import FieldValidator
from dyn_cli.frontend.protocols.common.request import read_sampling
from dyn_cli.frontend.validation import Json, convert_fields, drop_nulls

OPTION_NAMES = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "seed")},
    **{name: name for name in ("presence_penalty", "frequency_penalty", "stop")},
    "repetition_penalty": "repeat_penalty",
    "max_tokens": "num_predict",
}
"""Ollama's name for each of dyn's request fields that it has as an option."""

_NEUTRAL_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_DEFAULT_REPEAT_LAST_N = 64
# Each unsupported option has the values that ask for nothing, which clients send as defaults.
_MISSING_SAMPLERS = {
    "mirostat": (0,),
    "typical_p": (1,),
    "tfs_z": (1,),
    "penalize_newline": (True,),
}
_LOADING_OPTIONS = {
    "num_gpu": (-1,),
    "num_batch": (512,),
    **dict.fromkeys(("num_thread", "main_gpu"), (0,)),
    **dict.fromkeys(("use_mmap", "f16_kv"), (True,)),
    **dict.fromkeys(
        ("numa", "low_vram", "use_mlock", "logits_all", "vocab_only", "embedding_only"), (False,)
    ),
}
# These tune only Mirostat, which is rejected, and context shifting, which never happens here.
_TUNING_OPTIONS = ("mirostat_tau", "mirostat_eta", "num_keep")
_DURATION = re.compile(r"[+-]?(?:0|(?:(?:\d+(?:\.\d*)?|\.\d+)(?:ns|us|µs|ms|s|m|h))+)")


class _TypedOptions(Struct):
    """The options that are not passed on as they are, to be validated with the model's defaults."""

    num_predict: int = -1
    num_ctx: Annotated[int, Meta(ge=0)] = 0
    repeat_last_n: int = -1
    stop: list[str] = []


class OllamaOptions(NamedTuple):
    """What a request's `options` ask for."""

    sampling: Json
    stop: list[str]


def read_options(
    given: Json, model: ServedModel, validator: FieldValidator, logprobs: int | None = None
) -> OllamaOptions:
    options = drop_nulls(given)
    for name, value in options.items():
        _check_supported(name, value)
    typed = convert_fields(options, _TypedOptions, within="options")
    _check_context_length(typed.num_ctx, model)
    fields = {ours: options[theirs] for ours, theirs in OPTION_NAMES.items() if theirs in options}
    max_tokens = None if typed.num_predict < 0 else typed.num_predict
    sampling = read_sampling(fields, max_tokens=max_tokens, logprobs=logprobs)
    if typed.repeat_last_n == 0:
        sampling |= _NEUTRAL_PENALTIES
    elif typed.repeat_last_n > 0:
        _check_penalty_window(
            typed.repeat_last_n, model.card.default_sampling | sampling, validator
        )
    return OllamaOptions(sampling, typed.stop)


def check_keep_alive(
    keep_alive: float | str | None, validator: FieldValidator, *, has_input: bool
) -> None:
    """Reject a request to unload the model, and report any other limit on how long it stays."""
    if keep_alive is None:
        return
    if isinstance(keep_alive, str) and not _DURATION.fullmatch(keep_alive[:100]):
        raise InvalidRequest(
            'keep_alive must be a number of seconds, or a duration such as "5m".', "keep_alive"
        )
    is_zero = not re.search("[1-9]", str(keep_alive))
    if is_zero and not has_input:
        raise InvalidRequest(
            "A client cannot unload a model with keep_alive 0. Run `dyn unload` on the server.",
            "keep_alive",
        )
    if is_zero or not str(keep_alive).startswith("-"):  # a negative value means no limit
        validator.report_unhonored(
            "keep_alive has no effect, because the server's settings decide how long a model "
            "stays loaded",
            "keep_alive",
        )


def _check_supported(name: str, value: object) -> None:
    path, supported = f"options.{name[:64]}", [*OPTION_NAMES.values(), "repeat_last_n", "num_ctx"]
    if name in supported or name in _TUNING_OPTIONS:
        return
    if value in (_MISSING_SAMPLERS | _LOADING_OPTIONS).get(name, ()):
        return
    if name in _LOADING_OPTIONS:
        raise InvalidRequest(
            f"{path} is not supported, because a request cannot change how dyn has loaded the "
            "model. Remove it, and pass the backend's own flag to `dyn serve`.",
            path,
        )
    raise InvalidRequest(
        f"{path} is not supported. Remove it. The options are {', '.join(supported)}.", path
    )


def _check_context_length(num_ctx: int, model: ServedModel) -> None:
    """Accept a `num_ctx` that the server has room for. Ollama also caps it at the model's limit."""
    if model.task != "generate":  # an embedding model's context is the one that it was trained for
        return
    if min(num_ctx, model.card.context_length or num_ctx) > model.context_length:
        raise InvalidRequest(
            f"options.num_ctx is {num_ctx}, but {model.card.name} is served with a context of "
            f"{model.context_length} tokens. Lower it, or start dyn with a higher --max-model-len.",
            "options.num_ctx",
        )


def _check_penalty_window(window: int, sampling: Json, validator: FieldValidator) -> None:
    if all(sampling.get(name, neutral) == neutral for name, neutral in _NEUTRAL_PENALTIES.items()):
        return
    path = "options.repeat_last_n"
    problem = f"{path} cannot limit dyn's penalties, which look at the whole sequence"
    if window != _DEFAULT_REPEAT_LAST_N:
        raise InvalidRequest(f"{problem}. Set it to -1, or to 0 for no penalties.", path)
    validator.report_unhonored(problem, path)  # clients send the default without being asked to
