"""Entry points of the helper processes that run in the engine's Python environment."""
