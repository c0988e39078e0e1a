"""The `hopper` back end, for latents: MLA's forward, and a Gluon backward for sm_90. `_passes` is its entry."""
