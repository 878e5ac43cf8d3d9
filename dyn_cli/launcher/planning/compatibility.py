"""The properties that pools must share to serve one model name.

A request can migrate between any two workers of a model, so all of them must treat it alike.
"""

from collections.abc import Callable
from operator import attrgetter

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.ipc.control import ModelSpec
from dyn_cli.processing.tokenizer.loading import get_tokenizer_path


def identify_tokenizer(card: ModelCard) -> str:
    """Return the digest of tokenizer.json, or the tokenizer's directory if it has no such file."""
    return card.tokenizer_digest if get_tokenizer_path(card).is_file() else card.tokenizer_dir


# These values and their order enter the model digest in etcd, which must match across releases.
_SHARED_PROPERTIES: dict[str, Callable[[ModelSpec], object]] = {
    "tokenizers": lambda model: identify_tokenizer(model.card),
    "served names": attrgetter("card.names"),
    "chat templates": attrgetter(
        "card.chat_templates", "card.template_kwargs", "card.content_format"
    ),
    "request limits": attrgetter("card.max_logprobs", "allow_auto_truncate"),
    "special tokens": attrgetter("card.special_tokens", "card.eos_token_ids"),
    "default sampling settings": attrgetter("card.default_sampling", "card.max_tokens_cap"),
    "parsers": attrgetter("card.tool_parser", "card.reasoning_parser", "stop_in_reasoning"),
    "preprocessors": attrgetter("preprocessor.code", "preprocessor.factory"),
}


def list_shared_properties(model: ModelSpec) -> list[object]:
    """Return the shared properties, except the tokenizer, which may be only a local path."""
    return [get(model) for label, get in _SHARED_PROPERTIES.items() if label != "tokenizers"]


def check_pools_compatible(
    first_pool: str, first_model: ModelSpec, second_pool: str, second_model: ModelSpec
) -> None:
    """Raise `ConfigError` if two pools with a served name in common differ in a shared property."""
    for label, get in _SHARED_PROPERTIES.items():
        if get(first_model) != get(second_model):
            name = min({*first_model.card.names} & {*second_model.card.names})
            raise ConfigError(
                f"The pools {first_pool} and {second_pool} both serve {name}, but their {label} "
                "differ. Make them the same, or give one pool another served-model-name."
            )
