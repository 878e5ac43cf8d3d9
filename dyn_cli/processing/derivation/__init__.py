"""Works out a model's output format from its own files, so that no parser needs to be named.

A chat template writes an assistant's earlier replies exactly as the model was trained to write new
ones. `replies` renders replies with a marker word in every slot, and the text between those words
is the format: `reasoning` and `calls` read it off. `declared` converts a `response_template`, and
`selection` picks the format that reads back further replies.
"""
