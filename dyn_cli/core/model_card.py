"""The model card: what every process must agree on about a model."""

from typing import Any, Literal

from msgspec import Struct

ContentFormat = Literal["auto", "string", "openai"]


class ModelCard(Struct, frozen=True, kw_only=True):
    """Resolved once by the launcher, before any worker starts."""

    names: tuple[str, ...]
    """The names that clients use. The first is the one in metrics and status."""
    model_dir: str
    tokenizer_dir: str
    tokenizer_digest: str
    tokenizer_mode: str = "auto"
    has_tokenizer_code: bool = False
    trust_remote_code: bool = False
    chat_templates: dict[str, str]
    """Jinja sources by name. Most models have only `default`, and base models have none."""
    has_custom_template: bool = False
    """`--chat-template` replaced the model's."""
    template_kwargs: dict[str, Any]
    """Template variables that a request may override."""
    special_tokens: dict[str, str]
    """`bos_token`, `eos_token` and so on."""
    eos_token_ids: tuple[int, ...]
    context_length: int | None
    """As the model's config states it. The engine has the last word, in `EngineInfo`."""
    default_sampling: dict[str, Any]
    """Fields of `Sampling` for requests that leave them out."""
    max_tokens_cap: int | None = None
    tool_parser: str | None = None
    """The format's name, as the user gave it or as it was detected."""
    reasoning_parser: str | None = None
    content_format: ContentFormat = "auto"
    """Whether the chat template gets each message's content as a string or as a list of parts."""
    max_logprobs: int = 20
    """The most top logprobs that a request may ask for. -1 allows the whole vocabulary."""
    parser_plugins: dict[str, str] = {}
    """Python files or modules that register the engine's parsers, by the flag that named each."""

    @property
    def name(self) -> str:
        return self.names[0]
