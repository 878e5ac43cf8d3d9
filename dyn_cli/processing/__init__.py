"""Pre- and postprocessing: from messages to token ids, and from token ids back to a response.

`preprocessor` renders the chat template (`chat`) and tokenizes (`tokenizer`), in the frontend.
`postprocessor` detokenizes and parses (`parsers`, `structured_output`), in the worker. The launcher
reads a model with `model_files`, and learns from `model_support` whether these two can handle it.
"""
