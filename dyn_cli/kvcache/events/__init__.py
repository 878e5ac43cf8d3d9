"""KV cache events: translating an engine's, and publishing those of the offload tiers."""
