"""Discovery: frontends learn about workers from their own launcher, or through etcd."""
