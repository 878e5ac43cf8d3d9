"""The disk tier: KV blocks as files in a directory that any number of processes share.

Three terms name a stored block:

- Its *space* identifies everything, apart from the tokens, that decides its bytes: the weights, the
  engine, its settings and the tensor layout. Each space is a subdirectory. See `identity`.
- Its *key* is a hash of the prefix that ends with the block, and names its file within the space.
- Its *router hash* is the hash under which the router indexes it. That is the key again, except
  under SGLang, which makes its own keys.

`tier` is the engine's non-blocking view of one space. It uses `store`, which keeps the files
(`block_file`) and the SQLite `index` consistent and within the size limit.

Users' caches must stay readable by later releases. Change nothing that reaches the disk or enters a
space or a key. docs/reference/disk-format.md specifies the format.
"""
