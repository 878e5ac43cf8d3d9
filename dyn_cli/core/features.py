"""What a request may ask of an engine, and what an engine says that it can do."""

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import Request, Sampling

NOT_GENERATIVE = "dyn serves only text generation so far, and has no route for this kind of model."

# The frontend and the worker see to these themselves, so they work on every backend.
COMMON_FIELDS = (
    *("max_tokens", "n", "stop", "stop_token_ids"),
    *("include_stop_str_in_output", "skip_special_tokens"),
)
_NEUTRAL = Sampling(max_tokens=1)
_SAMPLING_FIELDS = tuple(name for name in Sampling.__struct_fields__ if name not in COMMON_FIELDS)
_REQUEST_FIELDS = ("cache_salt", "structured_outputs")
ENGINE_FIELDS = (*_SAMPLING_FIELDS, *_REQUEST_FIELDS)
ABILITIES = ("cache_events", "dp_ranks", "lora", "speculation_metrics")
FEATURES = (*ENGINE_FIELDS, *ABILITIES)


@dataclass(frozen=True, slots=True, kw_only=True)
class Features:
    """Names from `FEATURES`. What is not listed is refused, fields that dyn gains later too."""

    honoured: Set[str] = frozenset()
    inert: Set[str] = frozenset()
    """Accepted without effect, which suits only an engine that makes its tokens up."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """A condition or a limit of a feature, or why it is missing. Each is a sentence."""

    def __post_init__(self) -> None:
        if unknown := {*self.honoured, *self.inert, *self.notes} - {*FEATURES, *COMMON_FIELDS}:
            raise ValueError(
                f"{', '.join(sorted(unknown))}: no such feature. Use {', '.join(FEATURES)}."
            )

    def refusals(self) -> dict[str, str]:
        """The request fields that cannot be honoured, each with its note if it has one."""
        taken = {*self.honoured, *self.inert}
        return {name: self.notes.get(name, "") for name in ENGINE_FIELDS if name not in taken}


def _is_neutral(name: str, value: object) -> bool:
    """Whether one of the `ENGINE_FIELDS` asks for nothing with this value."""
    return value == getattr(_NEUTRAL, name, None)


def uses_feature(request: Request, name: str) -> bool:
    return not _is_neutral(
        name, getattr(request if name in _REQUEST_FIELDS else request.sampling, name)
    )


def check_default_sampling(card: ModelCard, backend: str, refused: Collection[str]) -> None:
    """Otherwise every request would be refused, for a field that its client never sent."""
    for name, value in card.default_sampling.items():
        if name in refused and not _is_neutral(name, value):
            raise ConfigError(
                f"The default sampling sets {name}, which the {backend} backend cannot honour. "
                "Change it with --override-generation-config, or drop the model's defaults with "
                "--generation-config vllm."
            )
