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
