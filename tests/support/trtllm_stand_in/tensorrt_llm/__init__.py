"""A stand-in for the part of TensorRT-LLM's API that dyn uses. It shares no code with either.

The stand-in keeps the real engine's names, defaults, errors and quirks, as its documentation and
sources give them. Behind that API, `_stand_in` has a made-up model, a prefix cache and a scheduler.

TRTLLM_STAND_IN_CRASH_FILE names a file whose appearance kills the executor.
"""

from tensorrt_llm._stand_in.ranks import mpi_rank
from tensorrt_llm.llmapi.llm import LLM
from tensorrt_llm.sampling_params import SamplingParams

__all__ = ["LLM", "SamplingParams", "mpi_rank"]
__version__ = "1.3.0rc29"
