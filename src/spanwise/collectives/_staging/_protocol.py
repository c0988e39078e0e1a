"""How the matmuls and the all-reduce move tensors. A rank's row of the workspace has a header and two large slots.

Each launch is one round, or for a large all-reduce two. A round uses slot `round % SLOTS` of every rank:

- To gather, a rank copies its shard into its own slot and sets a flag at each peer, part by part. The peers pull it.
  The all-reduce's rounds are gathers too.
- To scatter, a rank writes its products into their owners' slots, and then sets a flag at each.

In every round a rank waits for a flag from every peer. That flag follows the peer's whole round before, so when a rank
starts a round, no rank still uses its slot. What does not fit a slot takes several rounds: a workspace never grows.
"""

from spanwise.collectives._workspace import MOST_RANKS, SLOTS, Workspace

SLOT_BYTES = 64 * 2**20
MOST_PARTS = 32
MOST_REDUCED_BYTES = 16 * 2**20
"""A larger all-reduce is left to NCCL, whose links then count for more than its latency."""
_ONE_SHOT_EXTRA_BYTES = 3 * 2**19

# The header, in int64 words. The counters, from NEXT_TASK_AT to FLAGS_AT, start each round at 0.
ROUND_AT, FAILURE_AT = 0, 1
JOINED_AT = 2
"""The CTAs of an all-reduce that have read the round. It is 0 between launches."""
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


def shots_for(message_bytes: int, size: int) -> int:
    """Of an all-reduce. One shot reads about `size - 2` messages more than two do, and saves a wait for the peers."""
    return 1 if (size - 2) * message_bytes <= _ONE_SHOT_EXTRA_BYTES else 2
