"""Lowerings to vector code for the host CPU."""
