"""Runs a chain of passes a tile at a time, so that all between its first and last stays in cache.

Each tile starts from copies of what it reads, with the boundary rules applied. After that every
read is a plain load at a fixed distance, whatever the size of the window.
"""
