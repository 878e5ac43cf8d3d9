# dyn's built-in engine, which needs no GPU:
#
#   dyn serve --config configs/transformers.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
backend: transformers

# Clients may use either name.
served-model-name: [smol, gpt-4o-mini]

# Default sampling, for requests that do not set their own.
override-generation-config:
  temperature: 0.2

max-model-len: 2048
# The KV cache has 512 blocks of 16 tokens, which take 360 MiB for this model.
num-blocks: 512
# Prompts are prefilled in chunks of this many tokens. Smaller chunks keep other streams smoother.
max-num-batched-tokens: 256
