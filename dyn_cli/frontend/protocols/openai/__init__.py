"""OpenAI's chat completions and completions, with the extra fields and routes of vLLM."""
