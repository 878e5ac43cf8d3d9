"""dyn serves a language model with one command.

The command line, the config file and the HTTP routes are the public interface, with `dyn_cli.api`
for plug-ins. Every other Python name in this package is private and may change.
"""

import os

# Child processes import this package through a link in a temporary directory, which may be deleted.
__path__ = list(map(os.path.realpath, __path__))
__version__ = "0.2.0"
