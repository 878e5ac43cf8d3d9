# A fleet without weights, for testing clients in CI:
#
#   dyn serve --config configs/sim.yaml --dyn-ready-file ready.json
#
# Only the model's config and tokenizer are downloaded.
model: HuggingFaceTB/SmolLM2-135M-Instruct
backend: sim
served-model-name: sim

# A free port. The ready file gets the URL.
port: 0

dyn-workers: 2
data-parallel-size: 2

# No waiting between tokens, and short answers.
step-ms: 0
reply-tokens: 32
