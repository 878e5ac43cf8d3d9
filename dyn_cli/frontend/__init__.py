"""The HTTP process: dialect, preprocessing, routing, links. It never imports an engine."""
