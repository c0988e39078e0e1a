"""How ranks that see each other's memory exchange messages, for the kernels and the host alike.

A rank's row of the workspace has an *inbox* for each *channel* and sender: a FIFO of two slots. A message is cut
into *chunks* of one slot, which are dealt to the channels, as in NCCL. In a channel's round, both ranks of a pair:

1. write a chunk into the other's slot, `round % SLOTS`;
2. set that slot's flag to the round and the message's digest, with release order;
3. wait, with acquire order, until the flag of their own slot shows the round;
4. read that slot.

No slot is ever handed back. A peer's flag for one round follows its reading of the round before, so it frees that slot.
"""

from spanwise.collectives._workspace import SLOTS, Workspace

CHANNELS = 8
"""In a workspace that the caller provides."""
GROUP_CHANNELS = 64
"""The channels in a group's workspace."""
SLOT_BYTES = 8192
WIDEST = 2**30
"""The most words in a row of a message."""

# An inbox, in int64 words: a flag for each slot, the channel's last round, padding to 128 bytes, and the slots.
ROUND_AT = SLOTS
SLOTS_AT = 16
INBOX_WORDS = SLOTS_AT + SLOTS * SLOT_BYTES // 8


def row_words(world_size: int, channels: int = CHANNELS) -> int:
    return world_size * channels * INBOX_WORDS


def channels_of(workspace: Workspace) -> int:
    return CHANNELS if workspace.offsets is None else len(workspace.own) // row_words(workspace.size, 1)
