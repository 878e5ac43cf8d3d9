"""TensorRT-LLM through its `LLM` API, with token ids in and out."""

from dyn_cli.core.backend import API_VERSION, Backend, EngineLaunch
from dyn_cli.core.engine import Engine
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.features import Features


def _start(launch: EngineLaunch) -> Engine:
    raise ConfigError("The trtllm backend is not supported yet.")


BACKEND = Backend(
    name="trtllm",
    api_version=API_VERSION,
    features=Features(),
    start=_start,
    requires={"tensorrt_llm": "tensorrt-llm"},
)
