"""The optional features that a request can use, and those that a backend supports."""

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import Request, Sampling

# The frontend and the worker implement these fields themselves, so they work on every backend.
COMMON_FIELDS = (
    *("max_tokens", "n", "stop", "stop_token_ids"),
    *("include_stop_str_in_output", "skip_special_tokens"),
    *("thinking_token_budget", "include_reasoning", "truncate_prompt_tokens"),
)
_NEUTRAL = Sampling(max_tokens=1)
_SAMPLING_FIELDS = tuple(name for name in Sampling.__struct_fields__ if name not in COMMON_FIELDS)
_REQUEST_FIELDS = ("cache_salt", "structured_outputs")
ENGINE_FIELDS = (*_SAMPLING_FIELDS, *_REQUEST_FIELDS)
ABILITIES = (
    *("cache_events", "dp_ranks", "lora", "speculation_metrics"),
    *("image", "audio", "video", "embed", "classify", "transcribe"),
    *("runtime_lora", "weight_updates", "sleep"),
)
FEATURES = (*ENGINE_FIELDS, *ABILITIES)


@dataclass(frozen=True, slots=True, kw_only=True)
class Features:
    """The features that a backend supports, by the names in the feature table.

    dyn rejects a request that uses any feature not listed here, including features that later
    releases of dyn add.
    """

    honoured: Set[str] = frozenset()
    """The features that the backend supports."""
    inert: Set[str] = frozenset()
    """The features that the backend accepts and ignores. That suits only a simulated engine."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """One sentence for a feature, which gives a condition, a limit, or the reason that it is
    missing.
    """

    def __post_init__(self) -> None:
        unknown = {*self.honoured, *self.inert, *self.notes} - {*FEATURES, *COMMON_FIELDS}
        if unknown:
            raise ValueError(
                f"{', '.join(sorted(unknown))}: no such feature. Use {', '.join(FEATURES)}."
            )

    def refusals(self) -> dict[str, str]:
        """Return the unsupported request fields, each with its note or an empty string."""
        accepted = {*self.honoured, *self.inert}
        return {name: self.notes.get(name, "") for name in ENGINE_FIELDS if name not in accepted}


def _is_neutral(name: str, value: object) -> bool:
    """Return whether `value` leaves the feature behind one of the `ENGINE_FIELDS` switched off."""
    return value == getattr(_NEUTRAL, name, None)


def uses_feature(request: Request, name: str) -> bool:
    """Return whether the request sets one of the `ENGINE_FIELDS` to a value that has an effect."""
    return not _is_neutral(
        name, getattr(request if name in _REQUEST_FIELDS else request.sampling, name)
    )


def check_default_sampling(card: ModelCard, backend: str, unsupported: Collection[str]) -> None:
    """Reject default sampling parameters that the backend does not support.

    Without this check at start-up, every request would fail for a field that its client never sent.
    """
    for name, value in card.default_sampling.items():
        if name in unsupported and not _is_neutral(name, value):
            raise ConfigError(
                f"The default sampling sets {name}, which the {backend} backend does not "
                "support. Change it with --override-generation-config, or drop the model's "
                "defaults with --generation-config vllm."
            )
