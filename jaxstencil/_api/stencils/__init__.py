"""The `stencil` decorator, and `shard`."""
