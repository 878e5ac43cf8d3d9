"""Reads a model's configs, tokenizer files and chat templates into a `ModelCard`."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.paths import expand_user_path
from dyn_cli.core.request import Sampling

_CONTEXT_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "n_ctx",
    "max_target_positions",
)
_MISTRAL_EOS_TOKEN_ID = 2  # This is `</s>` in every version of Mistral's tokenizers.
# The keys of generation_config.json that dyn reads, each with its field in `Sampling`.
_SAMPLING_FIELDS_BY_KEY = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}


class _AddedTokenEntry(msgspec.Struct):
    """An entry of `added_tokens` in tokenizer.json."""

    id: int
    content: str


class _TokenizerFile(msgspec.Struct):
    """The one part of tokenizer.json that is needed here. Decoding skips the large vocabulary."""

    added_tokens: list[_AddedTokenEntry] = []


def read_model_card(
    *,
    names: Sequence[str],
    model_dir: Path,
    tokenizer_dir: Path,
    chat_template: str | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    generation_config: str = "auto",
    generation_overrides: Mapping[str, Any] | None = None,
    preferred_sampling: Mapping[str, Any] | None = None,
) -> ModelCard:
    """Build a model's card from its files and the user's flags, or raise `ConfigError`.

    `chat_template` is Jinja source that replaces the model's templates. `generation_config` says
    where the default sampling comes from: `auto` is the model's generation_config.json, `vllm` or
    `trtllm` is nowhere, and anything else is a directory with such a file. `preferred_sampling`
    overrides the model's file, and the user's file and `generation_overrides` override that.
    """
    config = read_config(model_dir)
    tokenizer_file = tokenizer_dir / "tokenizer.json"
    tokenizer_data = tokenizer_file.read_bytes() if tokenizer_file.is_file() else b""
    config |= config.get("text_config") or {}
    generation = read_json_object(model_dir / "generation_config.json")
    tokenizer_config = read_tokenizer_config(tokenizer_dir)
    special_tokens = _collect_special_tokens(
        read_json_object(tokenizer_dir / "special_tokens_map.json"), tokenizer_config
    )
    overrides = _read_user_generation_config(generation_config, generation_overrides or {})
    preferred = dict(preferred_sampling or {})
    _check_sampling_keys("--preferred-sampling-params", preferred)
    model_defaults = generation if generation_config == "auto" else {}
    sampling = _convert_sampling(model_defaults | preferred | overrides)
    return ModelCard(
        names=tuple(names),
        model_dir=str(model_dir),
        tokenizer_dir=str(tokenizer_dir),
        tokenizer_digest=hashlib.sha256(tokenizer_data).hexdigest(),
        has_tokenizer_code="auto_map" in tokenizer_config,
        chat_templates=(
            {"default": chat_template}
            if chat_template
            else _read_chat_templates(tokenizer_dir, tokenizer_config)
        ),
        has_custom_template=bool(chat_template),
        template_kwargs=dict(template_kwargs or {}),
        special_tokens=special_tokens,
        eos_token_ids=(
            _find_eos_token_ids(config | generation, tokenizer_data, special_tokens)
            or _find_fallback_eos_token_ids(tokenizer_dir, tokenizer_config, special_tokens)
        ),
        context_length=next((config[key] for key in _CONTEXT_LENGTH_KEYS if config.get(key)), None),
        default_sampling=sampling,
        # As an override, max_new_tokens also caps requests. Anywhere else it is only a default.
        max_tokens_cap=sampling.get("max_tokens") if "max_new_tokens" in overrides else None,
    )


def read_config(model_dir: Path) -> dict[str, Any]:
    """Return the model's config.json, or params.json for a model in Mistral's own format."""
    for name in ("config.json", "params.json"):
        if (model_dir / name).is_file():
            return read_json_object(model_dir / name)
    raise ConfigError(
        f"{model_dir} has no config.json. MODEL must be a model in Hugging Face format."
    )


def read_tokenizer_config(tokenizer_dir: Path) -> dict[str, Any]:
    return read_json_object(tokenizer_dir / "tokenizer_config.json")


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or {} if the file does not exist."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{path} cannot be read: {error}. Fix the file, or download it again."
        ) from error
    if not isinstance(value, dict):
        raise ConfigError(f"{path} must hold a JSON object.")
    return value


def _collect_special_tokens(*configs: Mapping[str, Any]) -> dict[str, str]:
    """Return the text of `bos_token`, `eos_token` and the like. Later configs override earlier."""
    tokens = {}
    for config in configs:
        for name, token in config.items():
            text = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(text, str):
                tokens[name] = text
    return tokens


def _read_chat_templates(directory: Path, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """Return the templates by name. As in transformers, .jinja files override the JSON keys."""
    files = {path.stem: path for path in directory.glob("additional_chat_templates/*.jinja")}
    default = directory / "chat_template.jinja"
    if default.is_file():
        files["default"] = default
    if files:
        return {name: path.read_text("utf-8", "replace") for name, path in files.items()}
    stored = tokenizer_config.get("chat_template")
    match stored or read_json_object(directory / "chat_template.json").get("chat_template"):
        case str(source):
            return {"default": source}
        case list(entries):
            try:
                return {entry["name"]: entry["template"] for entry in entries}
            except (KeyError, TypeError) as error:
                raise ConfigError(
                    f"Each chat_template in {directory} must have a name and a template. Fix its "
                    "tokenizer_config.json, or pass --chat-template."
                ) from error
        case dict(named):
            return named
    return {}


def _find_eos_token_ids(
    config: Mapping[str, Any], tokenizer_data: bytes, special_tokens: Mapping[str, str]
) -> tuple[int, ...]:
    """Return the config's end-of-sequence ids, and the tokenizer's.

    Both are needed, because a chat model often ends its turn with the tokenizer's `eos_token`
    while its config names another.
    """
    try:
        added = msgspec.json.decode(tokenizer_data, type=_TokenizerFile).added_tokens
    except msgspec.DecodeError:
        added = []  # The engine's preprocessor will be used instead, and supplies its own ids.
    declared = config.get("eos_token_id")
    ids = [declared] if isinstance(declared, int) else list(declared or ())
    ids += [token.id for token in added if token.content == special_tokens.get("eos_token")]
    return tuple(dict.fromkeys(ids))


def _find_fallback_eos_token_ids(
    tokenizer_dir: Path, tokenizer_config: Mapping[str, Any], special_tokens: Mapping[str, str]
) -> tuple[int, ...]:
    """Find the end-of-sequence id of a model that has none in its configs or tokenizer.json."""
    if find_mistral_tokenizer(tokenizer_dir):
        return (_MISTRAL_EOS_TOKEN_ID,)
    added = tokenizer_config.get("added_tokens_decoder") or {}
    eos = special_tokens.get("eos_token")
    return tuple(int(n) for n, token in added.items() if eos and token.get("content") == eos)


def find_mistral_tokenizer(directory: Path) -> Path | None:
    """Return the tokenizer file in Mistral's own format, if the directory has one."""
    files = [
        *directory.glob("tekken.json"),
        *sorted(directory.glob("tokenizer.model.v*"), reverse=True),
    ]
    return next(iter(files), None)


def _check_sampling_keys(flag: str, values: Mapping[str, Any]) -> None:
    unknown = values.keys() - _SAMPLING_FIELDS_BY_KEY
    if unknown:
        raise ConfigError(
            f"{flag} cannot set {', '.join(sorted(unknown))}. "
            f"It accepts {', '.join(_SAMPLING_FIELDS_BY_KEY)}."
        )


def _read_user_generation_config(source: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings from `--generation-config DIR` and `--override-generation-config`."""
    _check_sampling_keys("--override-generation-config", overrides)
    if source in ("auto", "vllm", "trtllm"):  # An engine's name means its neutral defaults.
        return dict(overrides)
    file = expand_user_path(source) / "generation_config.json"
    if not file.is_file():
        raise ConfigError(
            f"--generation-config must be auto, vllm or a directory, and {file} does not exist."
        )
    return read_json_object(file) | dict(overrides)


def _convert_sampling(generation: Mapping[str, Any]) -> dict[str, Any]:
    """Convert generation_config.json's keys to validated fields of `Sampling`."""
    sampling = {
        field: generation[key]
        for key, field in _SAMPLING_FIELDS_BY_KEY.items()
        if generation.get(key) is not None
    }
    if sampling.get("top_k") in (-1, "-1"):  # vLLM and SGLang use -1 for "unrestricted".
        sampling["top_k"] = 0
    try:
        # The conversion is not strict, because YAML files often quote their numbers.
        validated = msgspec.convert({"max_tokens": 1} | sampling, Sampling, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"The default sampling is not valid: {error}. Correct it in "
            "--override-generation-config or --preferred-sampling-params, or drop the model's "
            "with --generation-config vllm."
        ) from error
    return {name: getattr(validated, name) for name in sampling}
