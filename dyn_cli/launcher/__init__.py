"""Starts, watches and stops the process tree. It is never on the request path."""
