"""`dyn bench`: load for any OpenAI-compatible server."""
