"""The implementations of every `dyn` command that is not a server: `cli` parses, these act."""
