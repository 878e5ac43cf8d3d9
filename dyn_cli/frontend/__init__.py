"""The frontend process: the HTTP APIs, preprocessing, routing and the links to workers.

The frontend never imports an engine. Its parts are layers, and each imports only those below it:

    main        follows the launcher's commands, serves and drains
    app         the table of routes
    monitoring  /metrics, /dyn/status and /dyn/explain
    protocols   parses each API into a `GenerationRequest`, and renders its responses
    serving     admits, tokenizes, routes and retries requests, without knowing about HTTP
    models      the served models, with their preprocessors and worker clients
    http        the HTTP server

Any layer may import `job` (the frontend's settings), `validation` (checks of clients' JSON),
`memory_budget` and `threads`.
"""
