"""The `hopper` back end: Gluon kernels for the steps that plain Triton does more slowly. `_passes` is its entry."""
