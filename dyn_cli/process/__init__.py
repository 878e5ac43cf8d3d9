"""Spawning children, and making sure that none is left behind."""
