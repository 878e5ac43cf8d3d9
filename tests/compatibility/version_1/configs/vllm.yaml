model: HuggingFaceTB/SmolLM2-135M-Instruct
backend: vllm

dyn-workers: 2
dyn-router: kv

max-model-len: 2048
enable-prefix-caching: true
