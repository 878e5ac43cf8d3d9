"""Blocks of KV cache: their bookkeeping, and the host and disk tiers under every engine."""
