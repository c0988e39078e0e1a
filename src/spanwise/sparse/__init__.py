"""Attention over the keys that each query selects. The public call is exported by `spanwise`."""
