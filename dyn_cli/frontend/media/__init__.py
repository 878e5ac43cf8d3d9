"""Loads the images, audio and video that requests name. Only workers decode images."""
