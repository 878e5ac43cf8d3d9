"""Starting child processes, and making sure that none of their descendants is left behind."""
