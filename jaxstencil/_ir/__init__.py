"""The representations of what a call computes. Nothing here chooses how it is run."""
