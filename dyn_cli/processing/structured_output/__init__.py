"""Plans the output of a request that has a JSON schema, regex, grammar or forced tool call.

One `OutputLayout` (see `layout`) yields both the grammar that the engine enforces (`rules`) and
the parser that reads the result (`constrained_output`), so the two cannot disagree.
"""
