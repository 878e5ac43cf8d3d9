"""The command-line interface. Each command parses its arguments, makes one call and prints.

Commands import their implementation only when they run, so that `dyn --help` stays fast.
"""
