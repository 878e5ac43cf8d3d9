"""OpenAI's routes for speech recognition."""
