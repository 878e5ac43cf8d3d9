"""Ollama's API: chat, generation, embeddings, and the descriptions of the served models."""
