import contextlib
import os
import sys
import time
import warnings

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.rank_pool import RankPool
from tests.testing.test_ranks import have_ended


def _looks_and_litters(rank):
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    is_clean = "LITTER" not in os.environ and "litter" not in sys.argv and "litter" not in str(warnings.filters)
    os.environ["LITTER"] = "1"
    sys.argv.append("litter")
    warnings.filterwarnings("error", "litter")
    addresses = {socket.laddr.ip for socket in psutil.Process().net_connections()}
    return os.getpid(), (total.item(), is_clean, addresses <= {"127.0.0.1", "::1"})


def test_calls_share_processes_but_no_group_or_settings(rank_pool):
    (pids, first), (fewer, second), (same, third) = (
        zip(*rank_pool.run(_looks_and_litters, size), strict=True) for size in (2, 1, 2)
    )
    assert pids == same and fewer == pids[:1]
    assert first == third == ((3, True, True),) * 2 and second == ((1, True, True),)


@pytest.mark.slow
def test_after_a_failure_or_a_time_out_the_processes_are_new():
    with contextlib.closing(RankPool()) as pool:
        pids = pool.run(lambda rank: os.getpid(), 1)
        with pytest.raises(RuntimeError, match="KeyError: 'absent'"):
            pool.run(lambda rank: {}["absent"], 1)
        pids += pool.run(lambda rank: os.getpid(), 1)
        with pytest.raises(TimeoutError, match=r"(?s)timed out.*in <lambda>"):
            pool.run(lambda rank: time.sleep(600), 1, timeout=2)
        pids += pool.run(lambda rank: os.getpid(), 1)
    assert len(set(pids)) == 3 and have_ended(pids)
