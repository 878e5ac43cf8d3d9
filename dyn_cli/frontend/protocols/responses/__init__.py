"""OpenAI's Responses, without state."""
