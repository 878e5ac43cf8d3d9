"""The route /dyn/explain: how a request would be routed, and why it would miss the cache."""
