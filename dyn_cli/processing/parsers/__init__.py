"""Streaming parsers that split a model's output into reasoning, content and tool calls.

Start with `output_parser`, which chains the stages, and `formats`, which lists the known formats.
"""
