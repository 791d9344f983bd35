"""The parts of `jaxstencil.ndimage`: SciPy's arguments, and a stencil for each kind of filter."""
