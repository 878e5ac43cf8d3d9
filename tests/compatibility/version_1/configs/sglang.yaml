model: HuggingFaceTB/SmolLM2-135M-Instruct
backend: sglang

dyn-workers: 2

context-length: 2048
page-size: 32
