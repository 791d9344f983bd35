"""Reductions of large windows: finds them in a kernel, and computes each by its own algorithm."""
