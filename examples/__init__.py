"""Programs to read and run. The tests run each at a small size."""
