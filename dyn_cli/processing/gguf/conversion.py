"""Converts a GGUF file's metadata into the small files of a model in Hugging Face's format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import GgufFile
from dyn_cli.processing.gguf.header import list_part_names, read_header
from dyn_cli.processing.gguf.tokenizer import build_tokenizer_json
from dyn_cli.processing.gguf.vocabulary import GgufVocabulary, read_vocabulary

_TEMPLATE_KEY = "tokenizer.chat_template"
# The keys under `general.sampling`, each with its name in generation_config.json.
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# The values of `general.file_type`, counting from 0. A dash marks one that is no longer in use.
_FILE_TYPES = """
    F32 F16 Q4_0 Q4_1 - - - Q8_0 Q5_0 Q5_1 Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M
    Q6_K IQ2_XXS IQ2_XS Q2_K_S IQ3_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ3_M IQ2_S IQ2_M IQ4_XS IQ1_M BF16
    - - - TQ1_0 TQ2_0 MXFP4_MOE NVFP4 Q1_0
    """.split()  # noqa: SIM905


class ConvertedMetadata(NamedTuple):
    """A GGUF model's description, and the content of each of its small files by name."""

    gguf: GgufFile
    files: dict[str, bytes]


def convert_metadata(path: Path, *, with_tokenizer: bool = True) -> ConvertedMetadata:
    """Read the model that `path` is the file or a part of, or raise `ConfigError`."""
    parts = [path.with_name(name) for name in list_part_names(path.name)]
    headers = [read_header(part) for part in parts]
    metadata = headers[0].metadata
    architecture = str(metadata.get("general.architecture", ""))
    _check_generates_text(path, metadata, architecture)
    try:
        vocabulary = read_vocabulary(metadata)
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"{path} has no valid vocabulary under tokenizer.ggml: {error}. Pass the GGUF file of "
            "a language model."
        ) from error
    files = {
        "config.json": {
            "model_type": architecture,
            "vocab_size": len(vocabulary.tokens),
            "hidden_size": metadata.get(f"{architecture}.embedding_length"),
            "max_position_embeddings": metadata.get(f"{architecture}.context_length"),
            "eos_token_id": vocabulary.list_end_token_ids(),
        },
        "generation_config.json": _read_default_sampling(metadata),
        "tokenizer_config.json": _build_tokenizer_config(metadata, vocabulary),
    }
    if with_tokenizer:
        files["tokenizer.json"] = build_tokenizer_json(vocabulary, architecture)
    file_type = dict(enumerate(_FILE_TYPES)).get(metadata.get("general.file_type", -1), "")
    gguf = GgufFile(
        path=str(parts[0]),
        size_bytes=sum(part.stat().st_size for part in parts),
        num_parameters=sum(header.num_parameters for header in headers),
        quantization=file_type.strip("-"),
    )
    return ConvertedMetadata(gguf, {name: msgspec.json.encode(v) for name, v in files.items()})


def _check_generates_text(path: Path, metadata: Mapping[str, Any], architecture: str) -> None:
    if architecture == "clip" or metadata.get("general.type") in ("adapter", "mmproj", "imatrix"):
        raise ConfigError(
            f"{path} holds an addition to a model, such as a vision projector or a LoRA adapter. "
            "Pass the GGUF file of the model itself."
        )
    is_causal = metadata.get(f"{architecture}.attention.causal", True)
    if metadata.get(f"{architecture}.pooling_type") or not is_causal:
        raise ConfigError(
            f"{path} holds an embedding model or a reranker, and dyn serves GGUF files only to "
            "generate text. Name the model's safetensors repository instead."
        )


def _read_default_sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING_KEYS.items()}
    # The file has 32-bit floats, in which 0.95 is 0.949999988.
    return {name: round(v, 6) for name, v in values.items() if isinstance(v, int | float)}


def _build_tokenizer_config(
    metadata: Mapping[str, Any], vocabulary: GgufVocabulary
) -> dict[str, Any]:
    special_token_ids = {
        "bos_token": vocabulary.bos_token_id,
        "eos_token": vocabulary.eos_token_id,
        "unk_token": vocabulary.unknown_token_id,
        "pad_token": vocabulary.padding_token_id,
    }
    config: dict[str, Any] = {
        name: vocabulary.get_text(token_id) for name, token_id in special_token_ids.items()
    }
    templates = [
        {"name": key[len(_TEMPLATE_KEY) + 1 :] or "default", "template": template}
        for key, template in metadata.items()
        if f"{key}.".startswith(f"{_TEMPLATE_KEY}.") and isinstance(template, str)
    ]
    if templates:
        config["chat_template"] = templates
    # Without a class, transformers would choose one by `model_type`, and rebuild the tokenizer.
    return config | {"tokenizer_class": "PreTrainedTokenizerFast"}
