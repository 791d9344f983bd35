"""A sweep as vector code, with one row of the grid in each lane.

Each row trails the one above by a few cells, so the lanes of a step lie on one wavefront.

    for band of rows, taken in order by whichever thread is free:
        for tile of steps:
            wait until the bands that it reads are far enough along
            transpose the rows that it reads into buffers, each shifted by its delay
            for step in tile: ...
            transpose its results back

Every cell runs the same operations as in a nested loop, so no schedule changes a bit.
"""

from jaxstencil.lowering.llvm.sweep.jobs import lower

__all__ = ["lower"]
