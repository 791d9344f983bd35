"""Lowerings to plain JAX operations."""
