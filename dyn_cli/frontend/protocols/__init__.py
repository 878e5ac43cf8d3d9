"""The HTTP APIs. Each parses its requests and renders its responses."""
