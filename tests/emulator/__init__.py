"""Runs the PTX of sm_90 kernels on host tensors, a warp at a time, for machines that have no such GPU.

It finds wrong results, races on shared memory, deadlocks and stray addresses. It says nothing of speed, or of ptxas.
"""
