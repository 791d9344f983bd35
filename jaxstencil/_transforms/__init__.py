"""Batches, tangents, adjoints and blocks, each from a representation to another of its kind."""
