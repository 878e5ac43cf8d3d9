"""How frontends learn of workers that they did not start."""
