"""Reads the `serving.properties` of a DJL LMI container as settings for dyn."""

import re

from dyn_cli.config.properties import Property, read_properties
from dyn_cli.config.sources import EngineFlag, SettingsSource
from dyn_cli.config.yaml_file import read_scalar, read_text
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.paths import expand_user_path

_BACKENDS = {
    **dict.fromkeys(("auto", "disable"), ""),
    **dict.fromkeys(("vllm", "lmi-dist"), "vllm"),
    **dict.fromkeys(("trtllm", "tensorrtllm"), "trtllm"),
    **dict.fromkeys(("scheduler", "hf-accelerate"), "transformers"),
    **{name: name for name in ("sglang", "transformers", "sim")},
}
_HANDLERS = {
    "djl_python.huggingface": "",
    "djl_python.lmi_vllm.vllm_async_service": "vllm",
    "djl_python.tensorrt_llm": "trtllm",
    "djl_python.lmi_trtllm.trtllm_async_service": "trtllm",
}
_RENAMED = {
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
_RENAMED_BY_BACKEND = {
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
_WORKERS = ("minWorkers", "gpu.minWorkers", "maxWorkers", "gpu.maxWorkers")
"""The last of these that a file has counts."""
_UNUSED_FILES = {
    "requirements.txt": "Install those packages yourself",
    "adapters": "Name each adapter to the engine, as with vLLM's --lora-modules",
}
_NEEDLESS = {
    **dict.fromkeys(("option.mpi_mode", "option.async_mode"), "dyn starts the engine itself"),
    **dict.fromkeys(("batch_size", "max_batch_delay"), "engines batch continuously"),
    "job_queue_size": "requests wait in the engine's own queue",
    "option.predict_timeout": "a request runs until it ends or its client leaves",
    "option.parallel_loading": "workers always start together",
    "option.enable_streaming": "each request says whether it streams",
}
_OPTION = re.compile(r"option\.([A-Za-z][\w.-]*)")


def read_lmi_file(name: str) -> SettingsSource:
    given = {key: p for key, p in read_properties(name, read_text(name)).items() if p.value}
    layer = SettingsSource()
    folder = expand_user_path(name).absolute().parent
    if "option.entryPoint" not in given and (folder / "model.py").exists():
        raise ConfigError(
            f"{name}: LMI would run the model.py beside it, and dyn runs no custom handlers. "
            "Move it away, and see --dyn-preprocessor and --dyn-postprocessor."
        )
    for unused, fix in _UNUSED_FILES.items():
        if (folder / unused).exists():
            layer.notices.append(f"{name}: unlike LMI, dyn does not read {unused}. {fix}.")
    backend = _read_backend(layer, given)
    given.setdefault("option.model_id", Property(str(folder), name))
    for workers in [given.pop(key) for key in _WORKERS if key in given]:
        read_scalar(layer, "dyn-workers", *workers)
    for key, (value, origin) in given.items():
        if key in _NEEDLESS:
            layer.notices.append(f"{origin}: {key} is not needed: {_NEEDLESS[key]}.")
        elif key == "load_on_devices":
            raise ConfigError(f"{origin}: dyn does not support {key}. Use --dyn-gpus.")
        elif key == "option.task":
            _one_of(key, given[key], {"text-generation": ""})
        elif option := _OPTION.fullmatch(key):
            _read_option(layer, option[1], value, origin, backend)
        else:
            raise ConfigError(
                f"{origin}: dyn does not support {key!r}. Remove it, or if it is the engine's, "
                "put `option.` before it."
            )
    return layer


def _read_backend(layer: SettingsSource, given: dict[str, Property]) -> str:
    """Takes its keys out of `given`. Nothing means the best one installed."""
    chosen = ""
    for key, known in (
        ("engine", {"python": "", "mpi": ""}),
        ("option.entryPoint", _HANDLERS),
        ("option.rolling_batch", _BACKENDS),
    ):
        if (found := given.pop(key, None)) and (backend := _one_of(key, found, known)):
            read_scalar(layer, "backend", chosen := backend, found.origin)
            if found.value.lower() == "lmi-dist":
                layer.notices.append(f"{found.origin}: lmi-dist is gone, so vllm takes its place.")
    return chosen


def _one_of(key: str, found: Property, known: dict[str, str]) -> str:
    if (value := found.value.lower()) not in known:
        raise ConfigError(
            f"{found.origin}: dyn does not support {key}={found.value}. Use {', '.join(known)}."
        )
    return known[value]


def _read_option(layer: SettingsSource, key: str, value: str, origin: str, backend: str) -> None:
    flag = (_RENAMED | _RENAMED_BY_BACKEND.get(backend, {})).get(key, key.replace("_", "-"))
    if key == "tensor_parallel_degree" and value.lower() == "max":
        layer.engine_flags.append(EngineFlag((f"--{flag}", value), origin, counts_gpus=True))
    elif not (key.endswith("_parallel_degree") and value == "1"):  # not every engine has the flag
        read_scalar(layer, flag, _DTYPES.get(value, value) if key == "dtype" else value, origin)
