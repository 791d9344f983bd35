"""The derivatives of branches and loops, and their pruning."""
