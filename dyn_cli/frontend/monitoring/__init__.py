"""The routes that report on the server: health, metrics, status and routing decisions."""
