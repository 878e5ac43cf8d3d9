"""Runs a parsed request: admission, routing, generation and migration."""
