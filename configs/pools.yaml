# vLLM and SGLang, each from its own virtual environment, behind one port and one name.
# Keys at the top hold for every pool.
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
