"""Continuous batching over a paged prefix cache, for the engines that dyn runs itself."""
