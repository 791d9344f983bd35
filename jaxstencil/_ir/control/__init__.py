"""Branches and loops as one lane sees them, and the lanes that run them."""
