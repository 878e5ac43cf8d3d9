"""The routes with which trainers change a model's adapters and weights."""
