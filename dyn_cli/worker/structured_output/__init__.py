"""Compiles and checks a request's grammar before the engine receives it."""
