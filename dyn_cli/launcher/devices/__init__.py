"""Discovery of GPUs and CPU cores, and their allocation to workers."""
