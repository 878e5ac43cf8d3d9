"""Turns the command line, environment variables and a config file into frozen settings.

`options/` declares what can be set. `command_line`, `yaml_file`, `lmi_file` and `sources` each read
one source, and `resolution` merges the sources into the records of `settings`.
"""
