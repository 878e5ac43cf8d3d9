"""Lays out a constrained answer. One plan gives both its grammar and the way to read it back."""
