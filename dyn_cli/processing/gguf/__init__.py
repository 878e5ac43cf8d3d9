"""Turns a GGUF file's metadata into the config and tokenizer files of Hugging Face's format.

The rest of dyn reads those files, and needs to know nothing about GGUF.
"""
