"""Reads what a model is for from its files, with the settings that each job needs."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.model_tasks import ModelTask, PoolingConfig, WhisperTokens
from dyn_cli.processing.model_files import read_config, read_json_object

# A name that just ends in `Model` proves nothing: ChatGLMModel generates text.
_ARCHITECTURES_BY_TASK: dict[ModelTask, str] = {
    "classify": r"ForSequenceClassification$",
    "embed": r"(Bert|BERT|Roberta|MPNet|Embedding)Model$|ForMaskedLM$",
    "transcribe": r"^WhisperForConditionalGeneration$",
}
_UNSERVED_ARCHITECTURES = {
    "a model that embeds images": r"(CLIP|Siglip2?)Model$",
    "a token classification model": r"ForTokenClassification$",
    "a reward model": r"RewardModel$",
    "a listwise reranker": r"ForRanking$",
    "a speech recognition model other than Whisper": r"ForCTC$",
}
_POOLING_METHODS_BY_OLD_KEY = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
}


class _Module(msgspec.Struct):
    """An entry of sentence-transformers' modules.json."""

    type: str
    path: str = ""


def add_model_task(card: ModelCard) -> ModelCard:
    """Return the card with the model's task and the settings for it."""
    directory = Path(card.model_dir)
    config, modules = read_config(directory), _read_modules(directory)
    task: ModelTask = "embed" if "Pooling" in modules else "generate"
    for candidate, pattern in _ARCHITECTURES_BY_TASK.items():
        if _find_architecture(config, pattern):
            task = candidate
            break
    whisper = _read_whisper_tokens(directory) if task == "transcribe" else None
    pooling = _read_pooling_config(directory, config, modules)
    return msgspec.structs.replace(card, task=task, pooling=pooling, whisper=whisper)


def check_architecture(card: ModelCard) -> None:
    """Raise `ConfigError` if the model is made for a job that dyn has no route for."""
    config = read_config(Path(card.model_dir))
    for kind, pattern in _UNSERVED_ARCHITECTURES.items():
        architecture = _find_architecture(config, pattern)
        if architecture:
            raise ConfigError(
                f"{card.name} is {kind} ({architecture}), and dyn has no route for such a model. "
                "Serve it with the engine's own server."
            )


def _find_architecture(config: Mapping[str, Any], pattern: str) -> str | None:
    names = map(str, config.get("architectures") or ())
    return next((name for name in names if re.search(pattern, name)), None)


def _read_modules(directory: Path) -> dict[str, Path]:
    """Return the directory of each of sentence-transformers' modules, by the module's class."""
    path = directory / "modules.json"
    try:
        data = path.read_bytes() if path.is_file() else b"[]"
        modules = msgspec.json.decode(data, type=list[_Module])
    except (OSError, msgspec.DecodeError) as error:
        raise ConfigError(
            f"{path} cannot be read: {error}. Fix the file, or download it again."
        ) from error
    return {module.type.rpartition(".")[2]: directory / module.path for module in modules}


def _read_pooling_config(
    directory: Path, config: Mapping[str, Any], modules: Mapping[str, Path]
) -> PoolingConfig:
    labels = config.get("id2label") or {}
    return PoolingConfig(
        method=_read_pooling_method(modules["Pooling"]) if "Pooling" in modules else None,
        normalizes="Normalize" in modules or "Pooling" not in modules,
        other_modules=tuple(sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"})),
        max_tokens=read_json_object(directory / "sentence_bert_config.json").get("max_seq_length"),
        labels=tuple(str(labels.get(str(n), f"LABEL_{n}")) for n in range(len(labels))),
        activation=_read_activation(config),
    )


def _read_pooling_method(directory: Path) -> str:
    config = read_json_object(directory / "config.json")
    methods = config.get("pooling_mode") or [
        method for key, method in _POOLING_METHODS_BY_OLD_KEY.items() if config.get(key)
    ]
    if not methods:
        raise ConfigError(
            f"{directory / 'config.json'} is missing, or names no pooling mode. Download the whole "
            "model, with its subdirectories."
        )
    return methods if isinstance(methods, str) else "+".join(methods)


def _read_activation(config: Mapping[str, Any]) -> Literal["auto", "identity", "sigmoid"]:
    name = (config.get("sentence_transformers") or {}).get("activation_fn")
    name = name or config.get("sbert_ce_default_activation_function") or ""
    if name.endswith("Identity") or config.get("problem_type") == "regression":
        return "identity"
    is_multi_label = config.get("problem_type") == "multi_label_classification"
    return "sigmoid" if name.endswith("Sigmoid") or is_multi_label else "auto"


def _read_whisper_tokens(directory: Path) -> WhisperTokens:
    path = directory / "generation_config.json"
    config = read_json_object(path)
    languages = config.get("lang_to_id", {}) if config.get("is_multilingual") else {}
    try:
        return WhisperTokens(
            start=config["decoder_start_token_id"],
            previous_text=config.get("prev_sot_token_id") or config["no_timestamps_token_id"] - 2,
            no_timestamps=config["no_timestamps_token_id"],
            languages={token.strip("<|>"): token_id for token, token_id in languages.items()},
            tasks=config["task_to_id"] if languages else {},
        )
    except KeyError as error:
        raise ConfigError(
            f"{path} lacks {error.args[0]}. Copy that file from the openai/whisper model that this "
            "one was trained from."
        ) from error
