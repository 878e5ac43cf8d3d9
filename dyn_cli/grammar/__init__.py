"""Grammar libraries behind one protocol. Only workers load them, and only when asked."""
