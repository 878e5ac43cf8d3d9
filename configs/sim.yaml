# Simulated workers that load no weights, for testing clients in CI:
#
#   dyn serve --config configs/sim.yaml --dyn-ready-file ready.json
#
# Only the model's config and tokenizer are downloaded.
model: HuggingFaceTB/SmolLM2-135M-Instruct
backend: sim
served-model-name: sim

# Listen on any free port. dyn writes the URL to the ready file.
port: 0

dyn-workers: 2
data-parallel-size: 2

# Generate without any delay, and keep responses short.
step-ms: 0
reply-tokens: 32
