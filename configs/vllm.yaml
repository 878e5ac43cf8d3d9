# Two vLLM workers behind the KV-aware router:
#
#   dyn serve --config configs/vllm.yaml
#
# Keys are long flag names. Flags and DYN_* environment variables override this file.
model: HuggingFaceTB/SmolLM2-135M-Instruct
backend: vllm

# Each worker gets its own GPUs, so this file needs two GPUs. With one GPU, add --dyn-workers 1.
dyn-workers: 2
dyn-router: kv
# If vLLM is installed in another environment:
# dyn-python: ~/venvs/vllm

# The remaining keys are vLLM's own flags, as in a `vllm serve --config` file.
max-model-len: 2048
enable-prefix-caching: true
