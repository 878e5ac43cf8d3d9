# Two vLLM workers behind the KV-aware router:
#
#   dyn serve --config configs/vllm.yaml
#
# Keys are long flag names. Flags and DYN_* variables beat this file.
model: HuggingFaceTB/SmolLM2-135M-Instruct
backend: vllm

# Each worker gets its own GPUs, so this file needs two. With one, add --dyn-workers 1.
dyn-workers: 2
dyn-router: kv
# If vLLM is installed in another environment:
# dyn-python: ~/venvs/vllm

# Every other key is vLLM's own, as in a `vllm serve --config` file.
max-model-len: 2048
enable-prefix-caching: true
