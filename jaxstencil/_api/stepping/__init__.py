"""Time stepping."""

from jaxstencil._api.stepping.loops import explain_steps, iterate, scan

__all__ = ["explain_steps", "iterate", "scan"]
