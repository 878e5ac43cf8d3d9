"""Splits streamed text into reasoning, content and tool calls."""
