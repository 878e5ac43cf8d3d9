apiVersion: v2
name: dyn
description: dyn's frontends and workers, which find each other through etcd
type: application
version: 0.2.0
