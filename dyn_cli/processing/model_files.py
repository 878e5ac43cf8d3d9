"""Reads a model's small files into a model card."""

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

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
_MISTRAL_EOS_TOKEN_ID = 2  # `</s>`, in every version of Mistral's tokenizers
_SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}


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
    """`chat_template` is a source. `generation_config` is `auto`, `vllm` (none) or a folder."""
    config = read_config(model_dir)
    tokenizer_file = tokenizer_dir / "tokenizer.json"
    tokenizer_data = tokenizer_file.read_bytes() if tokenizer_file.is_file() else b""
    config |= config.get("text_config") or {}
    generation = _read_json(model_dir / "generation_config.json")
    tokenizer_config = read_tokenizer_config(tokenizer_dir)
    special_tokens = _special_tokens(
        _read_json(tokenizer_dir / "special_tokens_map.json"), tokenizer_config
    )
    chosen = _chosen_generation_config(generation_config, generation_overrides or {})
    preferred = dict(preferred_sampling or {})  # unlike `chosen`, its max_new_tokens is no cap
    _check_sampling_keys("--preferred-sampling-params", preferred)
    sampling = _sampling((generation if generation_config == "auto" else {}) | preferred | chosen)
    return ModelCard(
        names=tuple(names),
        model_dir=str(model_dir),
        tokenizer_dir=str(tokenizer_dir),
        tokenizer_digest=hashlib.sha256(tokenizer_data).hexdigest(),
        has_tokenizer_code="auto_map" in tokenizer_config,
        chat_templates=(
            {"default": chat_template}
            if chat_template
            else _chat_templates(tokenizer_dir, tokenizer_config)
        ),
        has_custom_template=bool(chat_template),
        template_kwargs=dict(template_kwargs or {}),
        special_tokens=special_tokens,
        eos_token_ids=(
            _eos_token_ids(config | generation, tokenizer_data, special_tokens)
            or _fallback_eos_token_ids(tokenizer_dir, tokenizer_config, special_tokens)
        ),
        context_length=next((config[key] for key in _CONTEXT_KEYS if config.get(key)), None),
        default_sampling=sampling,
        max_tokens_cap=sampling.get("max_tokens") if "max_new_tokens" in chosen else None,
    )


def read_config(model_dir: Path) -> dict[str, Any]:
    for name in ("config.json", "params.json"):  # the second is Mistral's
        if (model_dir / name).is_file():
            return _read_json(model_dir / name)
    raise ConfigError(
        f"{model_dir} has no config.json. MODEL must be a model in Hugging Face format."
    )


def read_tokenizer_config(tokenizer_dir: Path) -> dict[str, Any]:
    return _read_json(tokenizer_dir / "tokenizer_config.json")


def _read_json(path: Path) -> dict[str, Any]:
    """A missing file is an empty one."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read: {error}. Mend it or fetch it again.") from error
    if not isinstance(value, dict):
        raise ConfigError(f"{path} must hold a JSON object.")
    return value


def _special_tokens(*configs: Mapping[str, Any]) -> dict[str, str]:
    tokens = {}
    for config in configs:
        for name, token in config.items():
            text = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(text, str):
                tokens[name] = text
    return tokens


def _chat_templates(folder: Path, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """Template files beat the older JSON keys, as in transformers."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").is_file():
        files["default"] = default
    if files:
        return {name: path.read_text("utf-8", "replace") for name, path in files.items()}
    stored = tokenizer_config.get("chat_template")
    match stored or _read_json(folder / "chat_template.json").get("chat_template"):
        case str(source):
            return {"default": source}
        case list(entries):
            try:
                return {entry["name"]: entry["template"] for entry in entries}
            except (KeyError, TypeError) as error:
                raise ConfigError(
                    f"Each chat_template in {folder} must have a name and a template. Mend its "
                    "tokenizer_config.json, or pass --chat-template."
                ) from error
        case dict(named):
            return named
    return {}


def _eos_token_ids(
    config: Mapping[str, Any], tokenizer_data: bytes, special_tokens: Mapping[str, str]
) -> tuple[int, ...]:
    """The config's ids and the tokenizer's, which often ends a chat turn with another."""

    class AddedToken(msgspec.Struct):
        id: int
        content: str

    class TokenizerFile(msgspec.Struct):
        added_tokens: list[AddedToken] = []

    try:
        added = msgspec.json.decode(tokenizer_data, type=TokenizerFile).added_tokens
    except msgspec.DecodeError:
        added = []  # the engine's preprocessor will take over, and it names its own
    stated = config.get("eos_token_id")
    ids = [stated] if isinstance(stated, int) else list(stated or ())
    ids += [token.id for token in added if token.content == special_tokens.get("eos_token")]
    return tuple(dict.fromkeys(ids))


def _fallback_eos_token_ids(
    tokenizer_dir: Path, tokenizer_config: Mapping[str, Any], special_tokens: Mapping[str, str]
) -> tuple[int, ...]:
    """Find the end token of a model that states it neither in a config nor in tokenizer.json."""
    if find_mistral_tokenizer(tokenizer_dir):
        return (_MISTRAL_EOS_TOKEN_ID,)
    added = tokenizer_config.get("added_tokens_decoder") or {}
    eos = special_tokens.get("eos_token")
    return tuple(int(n) for n, token in added.items() if eos and token.get("content") == eos)


def find_mistral_tokenizer(folder: Path) -> Path | None:
    """Return the tokenizer file in Mistral's own format, if the folder has one."""
    files = [*folder.glob("tekken.json"), *sorted(folder.glob("tokenizer.model.v*"), reverse=True)]
    return next(iter(files), None)


def _check_sampling_keys(flag: str, given: Mapping[str, Any]) -> None:
    if unknown := given.keys() - _SAMPLING_KEYS:
        raise ConfigError(
            f"{flag} cannot set {', '.join(sorted(unknown))}. It takes {', '.join(_SAMPLING_KEYS)}."
        )


def _chosen_generation_config(source: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """What the user's flags say, as opposed to the model's own file."""
    _check_sampling_keys("--override-generation-config", overrides)
    if source in ("auto", "vllm", "trtllm"):  # the engines name their neutral defaults
        return dict(overrides)
    file = expand_user_path(source) / "generation_config.json"
    if not file.is_file():
        raise ConfigError(
            f"--generation-config must be auto, vllm or a folder, and {file} does not exist."
        )
    return _read_json(file) | dict(overrides)


def _sampling(generation: Mapping[str, Any]) -> dict[str, Any]:
    sampling = {
        ours: generation[theirs]
        for theirs, ours in _SAMPLING_KEYS.items()
        if generation.get(theirs) is not None
    }
    if sampling.get("top_k") in (-1, "-1"):
        sampling["top_k"] = 0
    try:
        # Not strict, since YAML files often quote their numbers.
        checked = msgspec.convert({"max_tokens": 1} | sampling, Sampling, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"The default sampling is not valid: {error}. Correct it in "
            "--override-generation-config or --preferred-sampling-params, or drop the model's "
            "with --generation-config vllm."
        ) from error
    return {name: getattr(checked, name) for name in sampling}
