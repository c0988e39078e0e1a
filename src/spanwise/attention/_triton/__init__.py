"""The `triton` back end: portable kernels, with no limits but Triton's own. `_passes` is its entry."""
