"""A stencil in one pass over its arrays, with no copies."""
