"""Order statistics of large windows, as native code."""
