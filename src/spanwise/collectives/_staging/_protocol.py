"""How the matmuls move whole matrices. A rank's row of the workspace has a header and two large slots.

Each launch is one round, and uses slot `round % SLOTS` of every rank:

- To gather, a rank copies its shard into its own slot and sets a flag at each peer, part by part. The peers pull it.
- To scatter, a rank writes its products into their owners' slots, and then sets a flag at each.

In every round a rank waits for a flag from every peer. That flag follows the peer's whole round before, so when a rank
starts a round, no rank still uses its slot. What does not fit a slot takes several rounds: a workspace never grows.
"""

from spanwise.collectives._workspace import MOST_RANKS, SLOTS, Workspace

SLOT_BYTES = 64 * 2**20
MOST_PARTS = 32

# The header, in int64 words. The counters, from NEXT_TASK_AT to FLAGS_AT, start each round at 0.
ROUND_AT, FAILURE_AT = 0, 1
NEXT_TASK_AT = 16
LANDED_AT = 32
"""For each rank, how many parts of its shard have been gathered."""
FLAGS_AT = LANDED_AT + MOST_RANKS
"""[SLOTS, MOST_PARTS, MOST_RANKS]."""
SLOTS_AT = FLAGS_AT + SLOTS * MOST_PARTS * MOST_RANKS


def row_words(slot_bytes: int = SLOT_BYTES) -> int:
    return SLOTS_AT + SLOTS * slot_bytes // 8


def slot_bytes_of(workspace: Workspace) -> int:
    return (len(workspace.own) - SLOTS_AT) * 8 // SLOTS
