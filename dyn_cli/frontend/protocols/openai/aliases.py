"""Translates other servers' names for the fields of chat completions and completions."""

from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.frontend.protocols.common.other_servers import THINKING_BUDGET_NAMES
from dyn_cli.frontend.validation import FieldNames, Json, convert_fields

_ThinkingType = Literal["enabled", "adaptive", "disabled"]
_BUDGET = "thinking_token_budget"
# Chat templates use one of these two variables to turn reasoning on and off.
_THINKING_SWITCHES = ("chat_template_kwargs.enable_thinking", "chat_template_kwargs.thinking")
# SGLang's clients send this class, pickled and in hex, to have a budget enforced. dyn never loads
# the pickle.
_SGLANG_BUDGET_PROCESSOR = b"ThinkingBudgetLogitProcessor".hex()


class _Alias(NamedTuple):
    """Another server's field. A dot in a path leads into an object."""

    path: str
    targets: tuple[str, ...]
    """The paths of dyn's fields that get the value."""
    kind: Any = object
    """The value's type, if the targets' own types do not check it."""
    convert: Callable[[Any], object] = lambda value: value
    """Returns the targets' value, or None if the field has no effect."""


_ALIASES = (
    *(
        _Alias(name, (_BUDGET,), int, lambda n: None if n == -1 else n)
        for name in THINKING_BUDGET_NAMES
    ),
    # SGLang
    _Alias("custom_params.thinking_budget", (_BUDGET,)),
    _Alias("no_stop_trim", ("include_stop_str_in_output",), bool, lambda keeps: keeps or None),
    _Alias("extra_key", ("cache_salt",), str, lambda key: key or None),
    _Alias("routed_dp_rank", ("dyn.dp_rank",), int),
    _Alias("data_parallel_rank", ("dyn.dp_rank",), int),
    # Anthropic's field, as SGLang, DeepSeek and LiteLLM take it in a chat completion
    _Alias("thinking.type", _THINKING_SWITCHES, _ThinkingType, lambda kind: kind != "disabled"),
    _Alias("thinking.budget_tokens", (_BUDGET,)),
    _Alias("thinking.effort", ("reasoning_effort",)),
    # OpenRouter
    _Alias("reasoning.enabled", _THINKING_SWITCHES, bool),
    _Alias("reasoning.max_tokens", (_BUDGET,)),
    _Alias("reasoning.effort", ("reasoning_effort",)),
    _Alias("reasoning.exclude", ("include_reasoning",), bool, lambda excludes: not excludes),
    # llama.cpp
    _Alias("n_predict", ("max_tokens",), int, lambda n: None if n == -1 else n),
    _Alias("n_cmpl", ("n",)),
    _Alias("repeat_penalty", ("repetition_penalty",)),
    # Qwen's API
    _Alias("enable_thinking", _THINKING_SWITCHES, bool),
    # Dynamo
    _Alias("nvext.max_thinking_tokens", (_BUDGET,)),
    _Alias("nvext.ignore_eos", ("ignore_eos",)),
)
_ALIAS_ROOTS = {alias.path.partition(".")[0] for alias in _ALIASES}
_NESTED = {*_ALIAS_ROOTS, "chat_template_kwargs", "dyn"}


def resolve_aliases(fields: Json, known: Collection[str]) -> tuple[Json, FieldNames]:
    """Return the fields under dyn's names, and the names that the client used for them.

    An alias stays as it is unless its target is among the route's `known` fields.
    """
    names = FieldNames()
    if _ALIAS_ROOTS.isdisjoint(fields):
        return fields, names
    # Copy the objects too, because values move out of them and into them.
    nested = (name for name in _NESTED if isinstance(fields.get(name), dict))
    fields = fields | {name: dict(fields[name]) for name in nested}
    if isinstance(fields.get("thinking"), bool):
        fields["thinking"] = {"type": "enabled" if fields["thinking"] else "disabled"}
    for alias in _ALIASES:
        holder, key = _locate(fields, alias.path)
        if key not in holder or alias.targets[0].partition(".")[0] not in known:
            continue
        value = holder.pop(key)
        if value is not None:
            value = alias.convert(convert_fields(value, alias.kind, within=alias.path))
        for target in alias.targets if value is not None else ():
            _set_field(fields, target, value, alias.path, names)
    if _BUDGET in fields and _SGLANG_BUDGET_PROCESSOR in str(fields.get("custom_logit_processor")):
        del fields["custom_logit_processor"]
    return fields, names


def _locate(fields: Json, path: str) -> tuple[Json, str]:
    """Return the object that would hold the field at `path`, and the field's key in it."""
    parent, _, key = path.rpartition(".")
    holder = fields.get(parent) if parent else fields
    return holder if isinstance(holder, dict) else {}, key


def _set_field(fields: Json, target: str, value: object, path: str, names: FieldNames) -> None:
    """Give `target` the value of the client's field at `path`, unless it already has another."""
    parent, _, key = target.rpartition(".")
    holder = fields
    if parent:
        holder = fields[parent] = convert_fields(fields.get(parent, {}), Json, within=parent)
    if holder.setdefault(key, value) != value:
        raise InvalidRequest(
            f"{path} and {names[target]} are the same setting, and differ. Keep one.", path
        )
    names[target] = path
