"""Runs several time steps in one pass over memory.

The grid is cut into tiles, which overlap by what the steps of a pass need, so they never wait for
one another within it. A tile is swept along one axis, the *stream*. Each stage of each step trails
the one before by a few slices, and keeps only the slices that are still to be read, in a ring that
stays in cache. Rings have aligned rows. A stage may read past their ends, but uses nothing there.
"""
