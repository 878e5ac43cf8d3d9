# Two SGLang workers behind the KV-aware router:
#
#   dyn serve --config configs/sglang.yaml
#
# Keys are long flag names. Flags and DYN_* environment variables override this file.
model: HuggingFaceTB/SmolLM2-135M-Instruct
backend: sglang

# Each worker gets its own GPUs, so this file needs two GPUs. With one GPU, add --dyn-workers 1.
dyn-workers: 2
# If SGLang is installed in another environment:
# dyn-python: ~/venvs/sglang

# The remaining keys are SGLang's own flags, as in an `sglang serve --config` file.
context-length: 2048
page-size: 32
