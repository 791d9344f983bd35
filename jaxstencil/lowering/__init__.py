"""The back ends, and the registry that chooses between them."""
