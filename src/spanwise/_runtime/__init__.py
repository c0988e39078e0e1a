"""Registered ops, launching kernels, and the private names of PyTorch and Triton."""
