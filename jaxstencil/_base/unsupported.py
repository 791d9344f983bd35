"""How a pass or a back end declines."""


class Unsupported(ValueError):
    """Raised by a lowering rule to decline, and by a named back end that has declined."""

    __module__ = "jaxstencil.extend"
