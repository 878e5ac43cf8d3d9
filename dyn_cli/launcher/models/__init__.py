"""Fetching a model's files from disk, from the Hugging Face Hub or from a worker."""
