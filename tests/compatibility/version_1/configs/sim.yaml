model: HuggingFaceTB/SmolLM2-135M-Instruct
backend: sim
served-model-name: sim

port: 0

dyn-workers: 2
data-parallel-size: 2

step-ms: 0
reply-tokens: 32
