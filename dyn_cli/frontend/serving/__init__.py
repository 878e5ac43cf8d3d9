"""Runs a parsed request, whatever its API: admission, tokenization, routing and migration.

A request passes through `service`, `input_processor`, `generation` and `dispatcher`, in that
order. Outputs return through `sequence` to `generation`.
"""
