"""The parts that kernels share, whatever their operation."""
