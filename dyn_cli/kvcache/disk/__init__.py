"""The disk tier. Its format is a promise to users, and docs/kv-cache.md describes it."""
