"""Split-KV attention, as in Flash-Decoding: several CTAs divide a sequence's keys, and their partials are combined.

`launch` sizes the grids and the scratch. In an operation's kernel, `ranges` gives each CTA its keys and `partials`
stores what it found. `combine_triton` and `combine_hopper` are the second kernel, around `combine`.
Where requests differ in their counts of queries, `scheduler` first cuts them into `lists` of blocks.
"""
