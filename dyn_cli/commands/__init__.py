"""What the companion commands do."""
