"""Commands that inspect, change or talk to a running server."""
