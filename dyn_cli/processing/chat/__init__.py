"""Renders OpenAI-style messages into the text of a prompt, with the model's chat template.

`renderer` is the entry point. It runs templates with `template`, probes what each one supports
with `capabilities`, and adapts the messages to that with `normalize`.
"""
