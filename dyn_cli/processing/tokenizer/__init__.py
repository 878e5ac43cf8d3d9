"""Tokenizing and detokenizing, with optimizations that never change a token id or a character."""
