"""What the frontend reports about itself: health, metrics, status, the request log and traces."""
