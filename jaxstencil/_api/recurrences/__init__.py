"""Recurrences along one axis of an array."""

from jaxstencil._api.recurrences.scan import scan_along_axis

__all__ = ["scan_along_axis"]
