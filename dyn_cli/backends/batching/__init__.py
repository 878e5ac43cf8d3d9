"""Continuous batching over a paged prefix cache, shared by the sim and transformers backends."""
