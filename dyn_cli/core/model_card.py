"""The model card: the facts about a model on which all of dyn's processes must agree."""

from typing import Any, Literal

from msgspec import Struct

from dyn_cli.core.media import MediaKind, MediaPlaceholder
from dyn_cli.core.model_tasks import ModelTask, PoolingConfig, WhisperTokens
from dyn_cli.core.output_format import OutputFormat

ContentFormat = Literal["auto", "string", "openai"]

GGUF_WEIGHTS = "*.gguf"
"""The entry of `Probe.weights` by which a backend says that it loads GGUF files."""


class GgufFile(Struct, frozen=True, kw_only=True):
    """The GGUF file that holds a model's weights."""

    path: str
    """The local path of the file, or of its first part if the model is split."""
    size_bytes: int
    """The size of all parts together."""
    num_parameters: int
    quantization: str
    """llama.cpp's name for the file's type, such as `Q4_K_M`, or empty if it is unknown."""


class ModelCard(Struct, frozen=True, kw_only=True):
    """A model's names, files, chat templates and defaults.

    The launcher builds the card once, before any worker starts.
    """

    names: tuple[str, ...]
    """The model names that clients may use. Metrics and status show the first."""
    model_dir: str
    """The local directory that holds the model's config and weights."""
    tokenizer_dir: str
    """The local directory that holds the tokenizer's files."""
    tokenizer_digest: str
    """A hash of the tokenizer, by which dyn checks that two processes use the same one."""
    tokenizer_mode: str = "auto"
    """The value of `--tokenizer-mode`."""
    has_tokenizer_code: bool = False
    """Whether the tokenizer is defined by Python code that comes with the model."""
    trust_remote_code: bool = False
    """The value of `--trust-remote-code`."""
    chat_templates: dict[str, str]
    """The Jinja chat templates by name. Most models have only `default`, and base models have none.
    """
    has_custom_template: bool = False
    """Whether `--chat-template` replaced the model's own template."""
    template_kwargs: dict[str, Any]
    """The default variables of the chat template, which a request may override."""
    special_tokens: dict[str, str]
    """The text of special tokens by name, such as `bos_token` and `eos_token`."""
    eos_token_ids: tuple[int, ...]
    """The tokens with which the model ends a sequence."""
    context_length: int | None
    """The context length in the model's config. `EngineInfo.context_length` is the one in force."""
    default_sampling: dict[str, Any]
    """The values of `Sampling` fields for requests that leave them out."""
    max_tokens_cap: int | None = None
    """The upper limit that the generation config puts on a request's `max_tokens`."""
    tool_parser: str | None = None
    """The name of the tool call format, as the user gave it or as dyn detected it."""
    reasoning_parser: str | None = None
    """The name of the reasoning format, as the user gave it or as dyn detected it."""
    content_format: ContentFormat = "auto"
    """Whether the chat template gets each message's content as a string or as a list of parts."""
    max_logprobs: int = 20
    """The most top logprobs that a request may ask for. -1 allows the whole vocabulary."""
    parser_plugins: dict[str, str] = {}
    """Python files or modules that register the engine's parsers, by the flag that named each."""
    allow_control_tokens: bool = False
    """Whether text from users and tools that spells a control token is encoded as that token."""
    output_format: OutputFormat = OutputFormat()
    """The markup of the model's replies, as its chat template or `response_template` shows it."""
    task: ModelTask = "generate"
    """The job that the model's files say it does. `EngineInfo.task` is the one in force."""
    media: dict[MediaKind, MediaPlaceholder] = {}
    """The placeholder of each kind of media that the model takes in a chat."""
    pooling: PoolingConfig = PoolingConfig()
    """How the model makes an embedding or scores, if it is used for that."""
    whisper: WhisperTokens | None = None
    """The prompt tokens of a Whisper model."""
    gguf: GgufFile | None = None
    """The file of a GGUF model. `model_dir` then has no weights, only the file's metadata."""

    @property
    def name(self) -> str:
        """The model's first name, which metrics and status show."""
        return self.names[0]
