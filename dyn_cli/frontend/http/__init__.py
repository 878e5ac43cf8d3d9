"""The HTTP server and the plumbing that every route shares."""
