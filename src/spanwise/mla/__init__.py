"""Multi-head latent attention over a paged cache. The public calls are exported by `spanwise`."""
