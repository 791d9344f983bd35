"""What a stencil computes, and the kernels derived from it. Nothing here runs one."""
