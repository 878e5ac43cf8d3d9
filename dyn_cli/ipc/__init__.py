"""The messages that dyn's processes exchange, and the sockets that carry them.

A message's tag and field names are on the wire and in etcd, where other releases read them. A class
that was renamed therefore keeps its first name as its tag.
"""
