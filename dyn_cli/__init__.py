"""dyn serves a language model with one command.

The command line, the config file and the HTTP routes are the public interface, with `dyn_cli.api`
for plug-ins. Every other Python name in this package is private and may change.
"""

__version__ = "0.1.0"
