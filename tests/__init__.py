"""A regular package, or the `tests` that kernex installs would be imported in its place."""
