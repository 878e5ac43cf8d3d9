"""One engine on several hosts, each of which runs a launcher. On Ray, the driver does this instead.

The *leader* is an ordinary worker, and its launcher decides every start. Each *follower* holds one
connection to that launcher for one start of the engine. When either side's process ends, the
connection closes, the other side kills its own, and the followers connect again.
"""
