"""The launcher's output: its own messages and those of its child processes."""
