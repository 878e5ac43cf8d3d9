"""Autoscaling, loading models on demand, and swapping them when GPUs are short."""
