"""The portable kernels of paged attention."""
