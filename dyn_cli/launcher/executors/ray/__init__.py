"""Workers on a Ray cluster.

For each one the launcher has an ordinary child, a Ray driver, which stands in for it. Ray removes
what a dead driver made, so the keeper's promise reaches the cluster, and only the driver needs Ray.
"""
