"""Generators for the reference pages in docs/. Run them with `python -m scripts.docs`."""
