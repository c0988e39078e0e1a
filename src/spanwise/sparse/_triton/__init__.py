"""The `triton` back end: portable kernels. `_passes` is its entry."""
