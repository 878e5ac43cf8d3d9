"""The etcd client, through which `dyn frontend` finds the workers of `dyn worker`."""
