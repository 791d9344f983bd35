"""Strided views, and functions of windows that never build the windows."""

from jaxstencil._views.buffers import from_buffer
from jaxstencil._views.fusion import fuse
from jaxstencil._views.moving import moving_window
from jaxstencil._views.strided import as_strided, sliding_window_view, strided_add, strided_set

__all__ = [
    "as_strided",
    "from_buffer",
    "fuse",
    "moving_window",
    "sliding_window_view",
    "strided_add",
    "strided_set",
]
