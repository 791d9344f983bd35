"""Strided views, and functions of windows that never build the windows."""

from jaxstencil._api.views.buffers import from_buffer
from jaxstencil._api.views.moving import moving_window
from jaxstencil._api.views.strided import as_strided, sliding_window_view, strided_add, strided_set

__all__ = [
    "as_strided",
    "from_buffer",
    "moving_window",
    "sliding_window_view",
    "strided_add",
    "strided_set",
]
