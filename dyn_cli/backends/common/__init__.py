"""Code that several engine adapters share."""
