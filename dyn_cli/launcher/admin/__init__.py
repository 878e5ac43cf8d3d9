"""The launcher's side of the commands that find and control a running server."""
