"""Offloading of KV blocks from the engine's cache to host memory and to disk."""
