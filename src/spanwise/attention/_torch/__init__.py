"""The `torch` back end: plain PyTorch, for any device. `_passes` is its entry."""
