"""Generates Triton source. Only `cuda` and `interpreter` import Triton itself."""
