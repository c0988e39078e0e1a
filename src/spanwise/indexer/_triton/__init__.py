"""The `triton` back end. `_passes` is its entry."""
