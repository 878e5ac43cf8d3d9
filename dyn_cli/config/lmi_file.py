"""Reads the `serving.properties` of a DJL LMI (Large Model Inference) container as dyn's settings.

A key such as `option.max_model_len` becomes the flag `--max-model-len`, unless a table here gives
it another name.
"""

import re
from typing import NamedTuple

import javaproperties

from dyn_cli.config.sources import EngineFlag, SettingsSource, read_text_file
from dyn_cli.config.yaml_file import read_scalar
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.paths import expand_user_path

# The keys that choose the backend, each with its supported values. A later key overrides an earlier
# one, and "" leaves the choice open.
_BACKEND_KEYS = {
    "engine": {"python": "", "mpi": ""},
    "option.entryPoint": {
        "djl_python.huggingface": "",
        "djl_python.lmi_vllm.vllm_async_service": "vllm",
        "djl_python.tensorrt_llm": "trtllm",
        "djl_python.lmi_trtllm.trtllm_async_service": "trtllm",
    },
    "option.rolling_batch": {
        **dict.fromkeys(("auto", "disable"), ""),
        **dict.fromkeys(("vllm", "lmi-dist"), "vllm"),
        **dict.fromkeys(("trtllm", "tensorrtllm"), "trtllm"),
        **dict.fromkeys(("scheduler", "hf-accelerate"), "transformers"),
        **{name: name for name in ("sglang", "transformers", "sim")},
    },
}
_FLAG_NAMES = {
    "model_id": "model",
    "tgi_compat": "dyn-tgi-compat",
    "output_formatter": "dyn-lmi-formatter",
    "model_loading_timeout": "dyn-startup-timeout",
    "tensor_parallel_degree": "tensor-parallel-size",
    "pipeline_parallel_degree": "pipeline-parallel-size",
    "max_rolling_batch_size": "max-num-seqs",
    "max_rolling_batch_prefill_tokens": "max-num-batched-tokens",
    "quantize": "quantization",
}
_FLAG_NAMES_BY_BACKEND = {
    "trtllm": {
        "max_rolling_batch_size": "max-batch-size",
        "max_rolling_batch_prefill_tokens": "max-num-tokens",
    },
    "sglang": {
        "max_rolling_batch_size": "max-running-requests",
        "max_rolling_batch_prefill_tokens": "max-prefill-tokens",
        "max_model_len": "context-length",
    },
}
_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
# Each of these sets --dyn-workers, and overrides those before it here.
_WORKER_COUNT_KEYS = ("minWorkers", "gpu.minWorkers", "maxWorkers", "gpu.maxWorkers")
# Files beside serving.properties that LMI uses and dyn does not, with advice for the user.
_IGNORED_FILES = {
    "requirements.txt": "Install those packages yourself",
    "adapters": "Pass each LoRA adapter to the engine, for example with vLLM's --lora-modules",
}
# Keys that have no effect in dyn, with the reason.
_IGNORED_KEYS = {
    **dict.fromkeys(("option.mpi_mode", "option.async_mode"), "dyn starts the engine itself"),
    **dict.fromkeys(("batch_size", "max_batch_delay"), "engines batch continuously"),
    "job_queue_size": "--dyn-max-queue limits the waiting requests",
    "option.predict_timeout": "a request runs until it finishes or its client disconnects",
    "option.parallel_loading": "workers always start in parallel",
    "option.enable_streaming": "each request chooses whether to stream",
}
_OPTION_KEY = re.compile(r"option\.([A-Za-z][\w.-]*)")

_ENTRY = re.compile(
    r"""
    ^ (?![#!]) (?P<key> (?: \\. | [^\s=:\\] )* )
    (?P<separator> (?: [^\S\n] | \\\n )* [=:]? (?: [^\S\n] | \\\n )* )
    (?P<value> (?: \\. | [^\\\n] )* )
    """,
    re.VERBOSE | re.MULTILINE | re.DOTALL,
)
# An escape. The group matches only for a `\u` without four hex digits, as in `C:\users`.
_ESCAPE = re.compile(r"\\(?:(u)(?!(?:(?:\\\n)*[0-9A-Fa-f]){4})|.)", re.DOTALL)


class _LmiProperty(NamedTuple):
    """The value of one key, and the `FILE:LINE` that sets it."""

    value: str
    origin: str


def read_lmi_file(path: str) -> SettingsSource:
    """Return the options and engine flags that a `serving.properties` file stands for."""
    properties = _read_properties(path)
    source = SettingsSource()
    directory = expand_user_path(path).absolute().parent
    if "option.entryPoint" not in properties and (directory / "model.py").exists():
        raise ConfigError(
            f"{path}: LMI would run the model.py beside this file, but dyn runs no custom "
            "handlers. Remove model.py, and see --dyn-preprocessor and --dyn-postprocessor."
        )
    for name, advice in _IGNORED_FILES.items():
        if (directory / name).exists():
            source.notices.append(f"{path}: unlike LMI, dyn does not read {name}. {advice}.")

    backend = _pop_backend(source, properties)
    properties.setdefault("option.model_id", _LmiProperty(str(directory), path))
    for key in _WORKER_COUNT_KEYS:
        if key in properties:
            read_scalar(source, "dyn-workers", *properties.pop(key))
    for key, entry in properties.items():
        _read_property(source, key, entry, backend)
    return source


def _read_properties(path: str) -> dict[str, _LmiProperty]:
    """Return the file's properties that have a value. A key with two values is an error."""
    properties: dict[str, _LmiProperty] = {}
    line = 1
    for element in javaproperties.parse(_normalize(read_text_file(path, "--config"))):
        origin = f"{path}:{line}"
        line += element.source.count("\n")
        if not isinstance(element, javaproperties.KeyValue):
            continue
        # A `\u` escape can leave half a surrogate pair, which no command line can carry.
        value = re.sub("[\ud800-\udfff]", "\ufffd", element.value)
        earlier = properties.get(element.key)
        if earlier and earlier.value != value:
            raise ConfigError(
                f"{origin}: {element.key} is already set at {earlier.origin}. Keep one."
            )
        properties[element.key] = _LmiProperty(value, origin)
    return {key: entry for key, entry in properties.items() if entry.value}


def _normalize(text: str) -> str:
    r"""Repair what Java's syntax would misread in a file that was edited by hand.

    That is whitespace at the end of a line, no-break spaces around the `=`, and a `\u` that begins
    no Unicode escape, which loses its backslash as every unknown escape does. Lines keep their
    numbers.
    """
    text = "\n".join(line.strip() for line in re.split(r"\r\n?|\n", text))
    text = _ENTRY.sub(
        lambda m: m["key"] + re.sub(r"[^\S\n]", " ", m["separator"]) + m["value"], text
    )
    return _ESCAPE.sub(lambda match: match[1] or match[0], text)


def _pop_backend(source: SettingsSource, properties: dict[str, _LmiProperty]) -> str:
    """Set the backend from the keys that choose it, and remove those keys from `properties`.

    Return the backend's name, or "" if the file leaves the choice to dyn.
    """
    chosen = ""
    for key, backends in _BACKEND_KEYS.items():
        entry = properties.pop(key, None)
        if entry is None:
            continue
        _check_supported(key, entry, list(backends))
        backend = backends[entry.value.lower()]
        if backend:
            chosen = backend
            read_scalar(source, "backend", backend, entry.origin)
        if entry.value.lower() == "lmi-dist":
            source.notices.append(f"{entry.origin}: lmi-dist is discontinued, so dyn uses vllm.")
    return chosen


def _check_supported(key: str, entry: _LmiProperty, supported: list[str]) -> None:
    if entry.value.lower() not in supported:
        raise ConfigError(
            f"{entry.origin}: dyn does not support {key}={entry.value}. Supported values: "
            f"{', '.join(supported)}."
        )


def _read_property(source: SettingsSource, key: str, entry: _LmiProperty, backend: str) -> None:
    option_key = _OPTION_KEY.fullmatch(key)
    if key in _IGNORED_KEYS:
        source.notices.append(f"{entry.origin}: {key} is not needed: {_IGNORED_KEYS[key]}.")
    elif key == "load_on_devices":
        raise ConfigError(f"{entry.origin}: dyn does not support {key}. Use --dyn-gpus.")
    elif key == "option.task":
        _check_supported(key, entry, ["text-generation"])
    elif option_key:
        _read_option(source, option_key[1], entry, backend)
    else:
        raise ConfigError(
            f"{entry.origin}: dyn does not support {key!r}. Remove it, or if it is a flag of the "
            "engine, put `option.` before it."
        )


def _read_option(source: SettingsSource, key: str, entry: _LmiProperty, backend: str) -> None:
    """Add the property `option.KEY` to `source`, under the name that `backend` has for it."""
    value, origin = entry
    flag_names = _FLAG_NAMES | _FLAG_NAMES_BY_BACKEND.get(backend, {})
    flag = flag_names.get(key, key.replace("_", "-"))
    if key.endswith("_parallel_degree") and value == "1":
        return  # 1 is every engine's default, and not every engine has the flag
    if key == "tensor_parallel_degree" and value.lower() == "max":
        source.engine_flags.append(EngineFlag((f"--{flag}", value), origin, counts_gpus=True))
    else:
        read_scalar(source, flag, _DTYPES.get(value, value) if key == "dtype" else value, origin)
