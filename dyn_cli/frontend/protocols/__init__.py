"""The HTTP APIs, one package each.

In each package, `request` parses a body straight into a `GenerationRequest`, `response` renders
deltas in the API's format, and `routes` has the handlers. The APIs share only `common`, except
that LMI passes OpenAI-style bodies on to `openai`.
"""
