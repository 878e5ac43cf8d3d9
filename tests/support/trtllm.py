"""Settings that run the trtllm backend on a stand-in, because the real engine needs a GPU."""

from pathlib import Path

STAND_IN = Path(__file__).with_name("trtllm_stand_in")

TRTLLM_ENV = {"PYTHONPATH": str(STAND_IN), "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
TRTLLM_FLAGS = (
    *("--tp_size", "2", "--enable_attention_dp"),
    *("--set", "scheduler_config.waiting_queue_policy=priority"),
)
