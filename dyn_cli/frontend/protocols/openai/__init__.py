"""The OpenAI dialect, with the extra fields and routes that vLLM has."""
