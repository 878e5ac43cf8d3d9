"""Running workers on a Ray cluster.

    launcher -> driver (a local child) -> actor (on a cluster node) -> worker

For each worker, the launcher starts an ordinary child process, a Ray driver, which stands in for
the worker. Ray removes whatever a dead driver has created, so killing the driver also frees the
worker's GPUs in the cluster. The launcher itself never imports Ray.
"""
