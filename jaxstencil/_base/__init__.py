"""What every layer may use: JAX's versions, meshes, sizes, and the way to decline."""
