"""One of two ranks under `paddle.distributed.launch`. It saves its results in the folder that it is given."""

import sys
import warnings
from pathlib import Path
from unittest import mock

import paddle
import paddle.distributed as dist
import psutil
import pytest
import torch

from spanwise.compat import flashinfer
from spanwise.compat._paddle_groups import rendezvous_id
from spanwise.compat.paddle import flashmask_attention
from spanwise.compat.torch_npu import npu_all_gather_base_mm
from tests.compat.fusion_problems import PATTERNS, Fusion
from tests.compat.paddle_problems import CASES, Problem, in_paddle, in_torch, manuals_example


def listeners():
    return {each.laddr for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN}


def check_the_rendezvous(group, other):
    (first, was_new), (second, is_new) = rendezvous_id(group), rendezvous_id(group)
    assert (was_new, is_new, len(first)) == (True, False, 128) and first == second != rendezvous_id(other)[0]
    everyones = []
    dist.all_gather_object(everyones, first, group=group)
    assert everyones == [first, first]


def check_that_a_failure_to_listen_reaches_both_ranks(group):
    refusal = mock.patch("socket.create_server", side_effect=OSError("no such address"))
    with refusal, pytest.raises(RuntimeError, match=r"cannot listen on 127\.0\.0\.1 \(no such address\)"):
        rendezvous_id(group)


def check_the_gathering_matmul(group):
    torch.manual_seed(0)
    x, w = torch.randn(2, 4, 16, dtype=torch.float64), torch.randn(2, 16, 8, dtype=torch.float64)
    own = in_paddle(x[group.rank])
    own.stop_gradient = False
    out, gathered = npu_all_gather_base_mm(own, in_paddle(w[group.rank]), group, 2)
    out.sum().backward()
    expected = [x.flatten(0, 1) @ w[group.rank], x.flatten(0, 1), w.sum((0, 2)).expand(4, -1)]
    torch.testing.assert_close([in_torch(y) for y in (out, gathered, own.grad)], expected)
    out = flashinfer.all_gather_matmul(own, in_paddle(w[group.rank]), group)
    torch.testing.assert_close(in_torch(out), expected[0])


def check_the_fused_all_reduce(group):
    workspace = flashinfer.create_allreduce_fusion_workspace(world_size=2, rank=group.rank, group=group)
    for pattern in PATTERNS:
        Fusion(pattern, 2, 3, 640, torch.float16).check_from_paddle(group.rank, workspace)


def check_the_warning_of_an_unnamed_key_order(group):
    x, indices = paddle.ones([1, 8, 2, 4]), paddle.ones([1, 1, 16, 1], "int32")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", RuntimeWarning)
        flashmask_attention(x, x, x, causal=True, group=group)
        for order in ("rank", "local_last"):
            flashmask_attention(x, x, x, indices, causal=True, group=group, key_order=order)
        assert not seen
        for _ in range(2):
            flashmask_attention(x, x, x, indices, causal=True, group=group)
    assert [("key_order='local_last'" in str(each.message), each.filename) for each in seen] == [(True, __file__)]


def main(folder):
    world = dist.init_parallel_env()
    rank, group, spare, alone = world.rank, dist.new_group([0, 1]), dist.new_group([0, 1]), dist.new_group([0])
    paddles_own = listeners()

    x, indices = paddle.ones([1, 8, 2, 4]), paddle.ones([1, 1, 8, 1], "int32")
    with pytest.raises(ValueError, match="has 8 keys on axis 2, and needs 16"):
        flashmask_attention(x, x, x, indices, causal=True, group=group)
    assert flashmask_attention(x, x, x, indices, causal=True, group=alone).shape == x.shape

    with mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as spy:
        check_the_warning_of_an_unnamed_key_order(group)
        results = {name: Problem(case, 2).solve_in_paddle(rank, group) for name, case in CASES.items()}
        check_the_gathering_matmul(group)
        check_the_fused_all_reduce(group)
    assert spy.call_count == 1
    check_that_a_failure_to_listen_reaches_both_ranks(spare)
    check_the_rendezvous(spare, group)
    assert {address.ip for address in listeners() - paddles_own} == {"127.0.0.1"}

    problem = Problem(CASES["causal-2"], 2)
    mixed = [problem.solve_in_torch(rank, world)]
    assert not torch.distributed.is_initialized()
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mixed += [problem.solve_in_paddle(rank, each) for each in (torch.distributed.group.WORLD, spare)]
    torch.distributed.destroy_process_group()
    mixed.append(problem.solve_in_paddle(rank, group))

    exec(manuals_example(1), {})
    torch.save((results, mixed), folder / f"rank{rank}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
