"""Servers and loads that several benchmarks share."""
