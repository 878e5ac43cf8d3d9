"""What a model is for, and the settings of the models that do not generate text from text."""

from typing import Literal

from msgspec import Struct

ModelTask = Literal["generate", "embed", "classify", "transcribe"]
"""The job that a model does. A reranker is a classifier of text pairs with one label."""

AUDIO_SAMPLE_RATE = 16_000
"""The sample rate of Whisper's feature extractor, which nearly all audio models share."""


class PairTemplate(Struct, frozen=True):
    """The special tokens that a tokenizer puts around the two texts of a pair."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    second_segment_offset: int | None = None
    """The index in `between` at which segment id 1 begins, or None if all segment ids are 0."""


class PoolingConfig(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a model's own files say that its hidden states become an embedding or scores."""

    method: str | None = None
    """sentence-transformers' pooling mode, such as `mean`, `cls` or `lasttoken`."""
    normalizes: bool = True
    """Whether embeddings are scaled to length 1."""
    other_modules: tuple[str, ...] = ()
    """sentence-transformers' modules beside the transformer, the pooling and the normalization."""
    max_tokens: int | None = None
    """The longest input that the model was trained for, if that is less than its context."""
    labels: tuple[str, ...] = ()
    """A classifier's label for each score."""
    activation: Literal["auto", "identity", "sigmoid"] = "auto"
    """What turns logits into scores. `auto` is the sigmoid for one label, and else the softmax."""
    pair: PairTemplate | None = None
    """None if dyn cannot read the tokenizer."""


class PoolingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The options of a request for an embedding or for a classifier's scores."""

    use_activation: bool | None = None
    """Whether to normalize an embedding, or turn logits into scores. None is the model's way."""
    second_segment: int | None = None
    """The position from which the tokens of a text pair have segment id 1."""
    pair_texts: tuple[str, str] | None = None
    """The two texts of a pair, for an engine that cannot be given segment ids."""


class WhisperTokens(Struct, frozen=True, kw_only=True):
    """The special tokens from which the prompt of Whisper's decoder is built."""

    start: int
    previous_text: int
    no_timestamps: int
    """The timestamp tokens follow this one."""
    languages: dict[str, int]
    """The token of each language by its code. An English-only model has none."""
    tasks: dict[str, int]


TASKS_BY_RUNNER: dict[str, ModelTask] = {"generate": "generate", "pooling": "embed"}
"""The task that each value of vLLM's `--runner` asks for."""


def choose_task(asked: ModelTask | None, own: ModelTask) -> ModelTask:
    """Return a model's task, from the one that flags ask for and the one that its files name."""
    # The flags that turn on pooling do not tell embedding from classifying.
    keeps_own = own == "transcribe" or (asked, own) == ("embed", "classify")
    return own if asked is None or keeps_own else asked
