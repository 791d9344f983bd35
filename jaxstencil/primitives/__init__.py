"""The primitives, one to a file, each with its transformation rules."""
