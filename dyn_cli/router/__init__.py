"""Picks a worker and rank for a prompt. It does no I/O and has no clock."""
