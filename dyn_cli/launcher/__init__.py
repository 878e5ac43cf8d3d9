"""The launcher, which starts, supervises and stops a server's processes.

No prompt or token passes through the launcher, which only keeps finished responses. Reading order:

    main            `dyn serve` from arguments to exit, and the choice of executor and discovery
    servers         the three kinds of server: standalone, `dyn frontend` and `dyn worker`
    deployment      the workers as a whole: start, scale, reload and stop
    reconciler      the steps from the running workers to the desired ones
    supervisor      restarts after a crash
    worker_group    one worker through all of its restarts
    frontend_group  the frontend processes
    response_store  the stored responses that the frontends share

Those modules rely on these packages:

    planning        the checks and choices that come before any worker starts
    executors       where workers run: on this machine, or on Ray
    discovery       how frontends learn about workers: from this launcher, or through etcd
    devices         the machine's GPUs and cores, and their division among workers
    models          finding and downloading a model's files
    admin           the launcher's side of `dyn status`, `scale`, `reload` and `stop`
    console         the log
"""
