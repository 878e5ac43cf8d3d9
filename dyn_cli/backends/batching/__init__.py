"""Continuous batching over a paged prefix cache, for the engines that are built into dyn."""
