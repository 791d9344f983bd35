"""Rewrites of user functions into the primitives."""
