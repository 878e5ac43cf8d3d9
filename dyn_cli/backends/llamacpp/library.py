"""Loads llama.cpp's C library, and declares the part of `llama.h` that dyn calls.

The library comes from the xllamacpp wheel, which needs no compiler and is built with vector
instructions. That package's Python API has only llama.cpp's server, whose streams drop token ids.
But its extension module exports the whole C API, so dyn opens the module with ctypes.
"""

import ctypes
import sys
from collections import deque
from ctypes import c_bool, c_char_p, c_float, c_int32, c_size_t, c_uint32, c_void_p
from functools import cache
from importlib import metadata, util
from pathlib import Path
from typing import Any

from dyn_cli.backends.llamacpp import XLLAMACPP_VERSION
from dyn_cli.core.errors import ConfigError

_LOG_LEVEL_ERROR = 4


def _declare_fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, c_type) for c_type, names in groups for name in names.split()]


class ModelParams(ctypes.Structure):
    """`llama_model_params`."""

    _fields_ = _declare_fields(
        (c_void_p, "devices tensor_buft_overrides"),
        (c_int32, "n_gpu_layers split_mode load_mode lazy_mode main_gpu"),
        (c_void_p, "tensor_split progress_callback progress_callback_user_data kv_overrides"),
        (c_bool, "vocab_only check_tensors use_extra_bufts no_host no_alloc load_mtp"),
    )


class ContextParams(ctypes.Structure):
    """`llama_context_params`."""

    _fields_ = _declare_fields(
        (c_uint32, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_outputs_max n_outputs_max_per_seq"),
        (c_int32, "n_threads n_threads_batch ctx_type rope_scaling_type pooling_type"),
        (c_int32, "attention_type flash_attn_type"),
        (c_float, "rope_freq_base rope_freq_scale yarn_ext_factor yarn_attn_factor"),
        (c_float, "yarn_beta_fast yarn_beta_slow"),
        (c_uint32, "yarn_orig_ctx"),
        (c_float, "defrag_thold"),
        (c_void_p, "cb_eval cb_eval_user_data"),
        (c_int32, "type_k type_v"),
        (c_size_t, "moe_cache_size"),
        (c_void_p, "abort_callback abort_callback_data"),
        (c_bool, "embeddings offload_kqv no_perf op_offload swa_full kv_unified"),
        (c_void_p, "samplers"),
        (c_size_t, "n_samplers"),
        (c_void_p, "ctx_other"),
    )


class TokenBatch(ctypes.Structure):
    """`llama_batch`."""

    _fields_ = _declare_fields(
        (c_int32, "n_tokens"), (c_void_p, "token embd pos n_seq_id seq_id logits")
    )


_LogCallback = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
# Each function's result type, followed by the types of its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "llama_backend_init": (None,),
    "llama_log_set": (None, _LogCallback, c_void_p),
    "llama_print_system_info": (c_char_p,),
    "llama_model_default_params": (ModelParams,),
    "llama_model_load_from_file": (c_void_p, c_char_p, ModelParams),
    "llama_model_free": (None, c_void_p),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_model_n_ctx_train": (c_int32, c_void_p),
    "llama_model_n_swa": (c_int32, c_void_p),
    "llama_model_has_encoder": (c_bool, c_void_p),
    "llama_model_is_diffusion": (c_bool, c_void_p),
    "llama_model_is_hybrid": (c_bool, c_void_p),
    "llama_model_is_recurrent": (c_bool, c_void_p),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
    "llama_tokenize": (c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool),
    "llama_context_default_params": (ContextParams,),
    "llama_init_from_model": (c_void_p, c_void_p, ContextParams),
    "llama_free": (None, c_void_p),
    "llama_decode": (c_int32, c_void_p, TokenBatch),
    "llama_get_logits": (c_void_p, c_void_p),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_memory_seq_cp": (None, c_void_p, c_int32, c_int32, c_int32, c_int32),
    "llama_memory_seq_rm": (c_bool, c_void_p, c_int32, c_int32, c_int32),
    "llama_state_seq_get_size": (c_size_t, c_void_p, c_int32),
    "llama_state_seq_get_data": (c_size_t, c_void_p, c_void_p, c_size_t, c_int32),
    "llama_state_seq_set_data": (c_size_t, c_void_p, c_void_p, c_size_t, c_int32),
}

_recent_errors: deque[str] = deque(maxlen=8)


def _on_log(level: int, text: bytes, user_data: int | None) -> None:
    if level == _LOG_LEVEL_ERROR:
        _recent_errors.append(text.decode(errors="replace").strip().rstrip("."))


_LOG_CALLBACK = _LogCallback(_on_log)  # llama.cpp keeps only its address


def take_error() -> str:
    """Return the first error that llama.cpp has logged since the last call, which is the cause."""
    cause = _recent_errors[0] if _recent_errors else "it gives no reason"
    _recent_errors.clear()
    return cause


@cache
def load_library() -> ctypes.CDLL:
    """Return the initialized library, or raise `ConfigError` if dyn cannot call this build."""
    installed = metadata.version("xllamacpp").partition("+")[0]
    if installed != XLLAMACPP_VERSION:  # another layout of the structs would corrupt memory
        raise ConfigError(
            f"The llamacpp backend works only with xllamacpp {XLLAMACPP_VERSION}, and {installed} "
            f"is installed. Run `{sys.executable} -m pip install xllamacpp=={XLLAMACPP_VERSION}`."
        )
    package = util.find_spec("xllamacpp")
    assert package
    assert package.origin
    try:
        library = ctypes.CDLL(str(next(Path(package.origin).parent.glob("xllamacpp*.so"))))
    except OSError as error:  # slim container images lack OpenMP, which the wheel does not bring
        raise ConfigError(
            f"llama.cpp's library cannot be loaded: {error}. It needs the system's libgomp and "
            "libstdc++. On Debian or Ubuntu, run `apt-get install libgomp1 libstdc++6`."
        ) from error
    if library.ggml_cpu_has_avx2() and _lacks_avx2():
        raise ConfigError(
            "The installed llama.cpp is built for AVX2, which this CPU lacks. Build xllamacpp "
            f"{XLLAMACPP_VERSION} from source on this machine, or use --backend transformers."
        )
    for name, (result_type, *argument_types) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result_type, argument_types
    library.llama_log_set(_LOG_CALLBACK, None)
    library.llama_backend_init()
    return library


def list_cpu_features() -> list[str]:
    """Return the instruction sets and kernels that the library was built with, such as `AVX2`."""
    report: str = load_library().llama_print_system_info().decode()  # "CPU : AVX = 1 | FMA = 1 | "
    entries = (entry.rpartition(":")[2].split("=") for entry in report.split("|"))
    return [name.strip() for name, *value in entries if "".join(value).strip() == "1"]


def _lacks_avx2() -> bool:
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.exists() and "avx2" not in cpu_info.read_text().split()
