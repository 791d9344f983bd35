"""How a pass or a back end declines."""


class Unsupported(ValueError):
    """Raised by a lowering rule to decline, and by a named back end that has declined."""

    __module__ = "jaxstencil.extend"


class Unavailable(Unsupported, RuntimeError):
    """The back end's code could not be built or loaded, through no fault of the call."""
