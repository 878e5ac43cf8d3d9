"""Benchmarks and load tests of dyn. `python -m benchmarks` lists them."""
