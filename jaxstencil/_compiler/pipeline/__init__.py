"""A time step as stages that can follow one another through the grid, for any code generator."""
