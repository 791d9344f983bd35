"""Runs stencils, and loops of them, on grids that are split between devices."""
