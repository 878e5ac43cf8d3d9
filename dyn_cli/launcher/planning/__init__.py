"""Checks and decisions that the launcher makes before any worker starts."""
