"""References and sample masks for tests and benchmarks. Nothing here is public yet."""
