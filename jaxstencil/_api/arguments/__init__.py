"""How the public functions check their arguments, and pass them through `jit`."""
