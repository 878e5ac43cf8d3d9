"""One package per engine, each imported only once it is chosen."""
