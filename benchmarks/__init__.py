"""Benchmarks and load tests of dyn. Run one with `python -m benchmarks NAME`."""
