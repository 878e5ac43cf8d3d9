# dyn serve --config configs/sglang.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
backend: sglang
dyn-workers: 2
# dyn-python: /path/to/the/venv/with/sglang

# SGLang's own flags
context-length: 2048
page-size: 32
