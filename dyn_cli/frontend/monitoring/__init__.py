"""The routes that report on the server: metrics, status and routing decisions."""
