# Two TensorRT-LLM workers behind the KV-aware router. This backend has not yet run on the real
# engine; see docs/guides/backends/trtllm.md.
#
#   dyn serve --config configs/trtllm.yaml
#
# Keys are long flag names. Flags and DYN_* environment variables override this file.
model: HuggingFaceTB/SmolLM2-135M-Instruct
backend: trtllm

# Each worker gets its own GPUs, so this file needs two GPUs. With one GPU, add --dyn-workers 1.
dyn-workers: 2
dyn-router: kv
# If TensorRT-LLM is installed in another environment:
# dyn-python: ~/venvs/trtllm

# The remaining keys are flags of `trtllm-serve`, or options from its own YAML file.
max_seq_len: 2048
enable_chunked_prefill: true
kv_cache_config:
  free_gpu_memory_fraction: 0.8
