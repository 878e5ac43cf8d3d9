"""Code that several benchmarks share. No benchmark imports another."""
