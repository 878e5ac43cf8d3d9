"""Bookkeeping for blocks of KV cache."""
