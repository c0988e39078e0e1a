"""The exchange kernel between processes, in Triton's interpreter. On a GPU it runs in compat/test_flashinfer.py."""

import time

import pytest
import torch
import torch.distributed as dist

import spanwise as sw
from spanwise.collectives._fifo import _protocol as wire
from spanwise.collectives._fifo import find_fifos, open_fifos
from spanwise.collectives._workspace import ROUNDS, check_health
from spanwise.platform._target import Target

SIZE = 3


def exchange(fifos, tensors):
    from spanwise.collectives._fifo._triton import launch

    return launch(Target("interpreter"), fifos, tensors)


def check_rounds(fifos):
    """Words of every width, views, a message that goes round the lanes, a slow rank, and a count that wraps."""
    for turn in range(5):
        rows = 5 if turn == 2 else 1
        everyone = [
            torch.randint(-99, 99, (SIZE, 2, SIZE, 7), dtype=torch.int8)[..., 1 + turn % 2 : 6],
            torch.randn(SIZE, rows, SIZE, 4000),
            torch.randn(SIZE, SIZE, 3, 2 + turn % 2).half().transpose(1, 2),
        ]
        time.sleep(0.2 * (turn % SIZE == fifos.rank))
        for got, x in zip(exchange(fifos, [x[fifos.rank] for x in everyone]), everyone, strict=True):
            assert torch.equal(got, x[:, :, fifos.rank].transpose(0, 1))
    check_health(fifos)


def check_failure(fifos, x, culprit, cause):
    for _ in range(2):
        (got,) = exchange(fifos, [x])
        assert got[:, culprit].isnan().all() and not got[:, fifos.rank].isnan().any()
        with pytest.raises(RuntimeError, match=f"rank {culprit} {cause}"):
            check_health(fifos)


def check_all(rank, path):
    torch.manual_seed(0)
    words = wire.row_words(SIZE) + 1
    workspace = torch.from_file(path, shared=True, size=SIZE * words, dtype=torch.int64).view(SIZE, words)

    def reopen(timeout, last_round=0):
        dist.barrier()
        open_fifos(workspace, rank, timeout)
        workspace[rank, wire.ROUND_AT :: wire.INBOX_WORDS] = last_round
        dist.barrier()
        return find_fifos(workspace, rank)

    check_rounds(reopen(300, ROUNDS - 3))
    check_failure(reopen(300), torch.ones(1, SIZE, 4 + (rank == 1)), int(rank != 1), "sent other shapes")
    fifos = reopen(0.01)
    if rank == 0:
        check_failure(fifos, torch.ones(1, SIZE, 4), 1, "sent nothing for 0.01 s")
    return rank


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off where there is a GPU")
def test_the_kernel_exchanges_between_processes_and_reports_failures(tmp_path):
    path = tmp_path / "workspace"
    path.write_bytes(b"\x55" * 8 * SIZE * (wire.row_words(SIZE) + 1))
    assert sw.testing.run_ranks(check_all, SIZE, str(path), timeout=600) == list(range(SIZE))
