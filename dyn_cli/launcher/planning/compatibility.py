"""What pools must share to be served under one name, since any of them may finish a request."""

from collections.abc import Callable
from operator import attrgetter

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.ipc.control import ModelSpec
from dyn_cli.processing.tokenizer.loading import get_tokenizer_path


def tokenizer_of(card: ModelCard) -> object:
    return card.tokenizer_digest if get_tokenizer_path(card).is_file() else card.tokenizer_dir


_SHARED: dict[str, Callable[[ModelSpec], object]] = {
    "tokenizers": lambda model: tokenizer_of(model.card),
    "served names": attrgetter("card.names"),
    "chat templates": attrgetter(
        "card.chat_templates", "card.template_kwargs", "card.content_format"
    ),
    "request limits": attrgetter("card.max_logprobs", "allow_auto_truncate"),
    "special tokens": attrgetter("card.special_tokens", "card.eos_token_ids"),
    "default sampling": attrgetter("card.default_sampling", "card.max_tokens_cap"),
    "parsers": attrgetter("card.tool_parser", "card.reasoning_parser", "stop_in_reasoning"),
    "preprocessors": attrgetter("preprocessor.code", "preprocessor.factory"),
}


def shared_facts(model: ModelSpec) -> list[object]:
    """Apart from the tokenizer, which may be known only by a path."""
    return [find(model) for what, find in _SHARED.items() if what != "tokenizers"]


def check_kinship(first_pool: str, first: ModelSpec, pool: str, model: ModelSpec) -> None:
    for what, find in _SHARED.items():
        if find(first) != find(model):
            name = min({*first.card.names} & {*model.card.names})
            raise ConfigError(
                f"The pools {first_pool} and {pool} both serve {name}, and their {what} differ. "
                "Make them the same, or give one pool another served-model-name."
            )
