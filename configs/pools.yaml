# vLLM and SGLang, each in its own virtual environment, serving one model name on one port:
#
#   dyn serve --config configs/pools.yaml
#
# Top-level keys apply to every pool.
model: HuggingFaceTB/SmolLM2-135M-Instruct
served-model-name: smol

pools:
  - name: vllm
    backend: vllm
    dyn-python: ~/venvs/vllm
    max-model-len: 2048
  - name: sglang
    backend: sglang
    dyn-python: ~/venvs/sglang
    context-length: 2048
