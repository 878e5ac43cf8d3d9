# Copy this file to .github/workflows/, and set the repository variable DYN_GIT_URL to dyn's git URL.
name: tests
on: [push, pull_request]

jobs:
  against-a-model:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: smollm2-135m
      - run: pip install "git+${{ vars.DYN_GIT_URL }}" openai pytest
      # dyn run sets the environment variables that the OpenAI and Anthropic SDKs read.
      - run: dyn run --backend sim --exec pytest
