"""The grammar libraries for structured output (llguidance and xgrammar), behind one protocol.

Only workers import the libraries, and only when a request needs one.

A library's `InvalidRequest` message is a clause without a final period. The worker puts the
library's name before it, so "it" in such a message is that library.
"""
