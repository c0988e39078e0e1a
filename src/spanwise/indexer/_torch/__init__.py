"""The `torch` back end. `_passes` is its entry."""
