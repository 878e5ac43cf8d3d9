"""Executors, which start workers either on this machine or on a Ray cluster."""
