"""The commands: parse, make one call, print."""
