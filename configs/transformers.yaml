# The embedded engine, which needs no GPU:
#
#   dyn serve --config configs/transformers.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
backend: transformers

# Clients may use either name.
served-model-name: [smol, gpt-4o-mini]

# The sampling of requests that set none.
override-generation-config:
  temperature: 0.2

max-model-len: 2048
# 512 blocks of 16 tokens: 360 MiB for this model.
num-blocks: 512
# Prompts are computed in chunks of this many tokens. Smaller chunks keep other streams smoother.
max-num-batched-tokens: 256
