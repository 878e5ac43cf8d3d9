"""The three kinds of server, which combine frontends, workers and discovery in different ways.

dyn serve       StandaloneServer      frontends and workers, with discovery over control sockets
dyn frontend    FrontendOnlyServer    frontends, which find their workers in etcd
dyn worker      WorkerOnlyServer      workers, which are registered in etcd
"""
