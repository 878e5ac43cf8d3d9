"""The worker process, which runs one engine and serves it to frontends over links.

A request arrives in `server`, belongs to its link's `session`, and is driven through the engine
and the postprocessor by `runner`. A worker may run in the engine's own Python environment, so this
package imports only libraries that every engine already depends on.
"""
