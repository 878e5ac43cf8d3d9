model: HuggingFaceTB/SmolLM2-135M-Instruct
backend: transformers

served-model-name: [smol, gpt-4o-mini]

override-generation-config:
  temperature: 0.2

max-model-len: 2048
num-blocks: 512
max-num-batched-tokens: 256
