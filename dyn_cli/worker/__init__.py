"""The engine's process: link server, engine, postprocessing. It may run in another environment."""
