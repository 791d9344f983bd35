"""Branches and loops that respect their mask under `vmap`."""

from jaxstencil._api.masks.control_flow import cond, masked_while, piecewise, switch
from jaxstencil._api.masks.transform import masked, vmap

__all__ = ["cond", "masked", "masked_while", "piecewise", "switch", "vmap"]
