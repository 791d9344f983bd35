"""Runs a chain of passes a tile at a time, so that all between its first and last stays in cache.

What a tile reads is copied, with the boundary rules applied. After that every read is a plain load
at a fixed distance, whatever the size of the window. The stages go down a tile together, a few rows
at a step, and each keeps only the rows that are still to be read, in a ring.
"""
