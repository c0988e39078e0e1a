"""FlashInfer's fused all-reduce and its all-gather matmul. The grids are its own, with fewer tokens."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from spanwise.collectives._staging import _protocol as staging
from spanwise.compat import _flashinfer_fusion
from spanwise.compat.flashinfer import (
    AllReduceFusionPattern,
    AllReduceFusionWorkspace,
    QuantizationSFLayout,
    TorchDistBackend,
    all_gather_matmul,
    allreduce_fusion,
    create_allreduce_fusion_workspace,
)
from spanwise.testing._streams import StreamRanks
from tests.compat.fusion_problems import BY_TOKEN, E4M3, FIXED, MX, OUTPUTS, PACKED, PATTERNS, Fusion, bytes_of
from tests.helpers import DEVICES

HALVES = (torch.float16, torch.bfloat16)


def alone(backend="auto"):
    return create_allreduce_fusion_workspace(backend, world_size=1, rank=0)


def solve(problem, rank, workspace):
    problem.check(problem.run(rank, workspace)[0])


def tensorrt_llms_grid(rank, size):
    """It gives FP8 a buffer of the input's dtype, and a scale of either sign. The switches take turns."""
    names = ("layout_code", "launch_with_pdl", "use_oneshot", "trigger_completion_at_end", "fp32_acc")
    both = (True, False)
    switches = itertools.cycle(itertools.product(range(3), both, (*both, None), both, both))
    for dtype, hidden in itertools.product(HALVES, (1024, 2048, 4096, 7168, 8192)):
        sizes = (size, rank, 2048, hidden, dtype)
        workspace = create_allreduce_fusion_workspace("trtllm", *sizes, comm_backend=TorchDistBackend())
        for (tokens, bias, scale), pattern in itertools.product([(1, 0.0, 0.3), (9, 1.0, -0.01)], (0, 1, *FIXED)):
            options = dict(zip(names, next(switches), strict=True), scale_factor=torch.tensor([scale]))
            problem = Fusion(pattern, size, tokens, hidden, dtype, weight_bias=bias, **options)
            given = problem.arguments(rank)
            given["quant_out"] = given["output"].clone()
            allreduce_fusion(workspace=workspace, **given)
            problem.check(given)
        workspace.destroy()


def unified_grid(rank, size):
    backends = itertools.cycle(["auto", "trtllm", "mnnvl"])
    for dtype, hidden in itertools.product(HALVES, (2880, 7168)):
        workspace = create_allreduce_fusion_workspace(next(backends), size, rank, 27, hidden, dtype, size)
        for tokens, pattern in itertools.product((1, 4, 15, 27, 11, 24), (0, 1)):
            solve(Fusion(pattern, size, tokens, hidden, dtype, rms_eps=1e-5), rank, workspace)
        for pattern in (*BY_TOKEN, *PACKED, *MX):
            solve(Fusion(pattern, size, 3, hidden, dtype, block_quant_group_size=64), rank, workspace)


def matmuls_grid(rank, size):
    torch.manual_seed(0)
    weights = torch.randn(8192 + size, 2048)[rank : rank + 8192]
    for dtype, rows in zip(HALVES, (1, 2), strict=True):
        inputs, w = torch.randn(size, rows, 8192).to(dtype), weights.to(dtype)
        got = all_gather_matmul(inputs[rank], w, dist.group.WORLD, verbose=True)
        torch.testing.assert_close(got, (inputs.flatten(0, 1).float() @ w.float()).to(dtype), atol=0.1, rtol=0.01)


@pytest.mark.slow_except("unified_grid-2")
@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("grid", [tensorrt_llms_grid, unified_grid, matmuls_grid], ids=lambda grid: grid.__name__)
def test_flashinfers_grids(rank_pool, grid, size):
    rank_pool.run(grid, size, size)


def in_subgroups(rank):
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    for where in ({"group": group}, {"comm_backend": TorchDistBackend(group)}):
        workspace = create_allreduce_fusion_workspace(world_size=2, rank=rank // 2, **where)
        assert (workspace.world_size, workspace.rank) == (2, rank // 2)
        solve(Fusion(1, 2, 2 + rank % 2, 64, torch.float32), rank // 2, workspace)
    with pytest.raises(ValueError, match=f"rank is {rank // 2} of 2, but in the group it is {rank} of 4"):
        create_allreduce_fusion_workspace(world_size=2, rank=rank // 2)


@pytest.mark.slow
def test_a_subgroup_is_named_by_group_or_by_comm_backend(rank_pool):
    rank_pool.run(in_subgroups, 4)


class Recorded(TorchDispatchMode):
    """The ops that are not views."""

    def __enter__(self):
        self.names = []
        return super().__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view:
            self.names.append(op.name())
        return op(*args, **kwargs or {})


def beyond_the_kernels_size(rank):
    workspace = create_allreduce_fusion_workspace()
    for pattern in (0, 4, 11):
        problem = Fusion(pattern, 2, 7, 64, torch.float16)
        with mock.patch.object(_flashinfer_fusion, "MOST_REDUCED_BYTES", 3 * 128), Recorded() as ops:
            given, _ = problem.run(rank, workspace)
        assert ops.names.count("spanwise::all_reduce_into") == 3
        problem.check(given)


def test_on_gloo_a_long_message_goes_in_parts_that_fit_the_kernel(rank_pool):
    rank_pool.run(beyond_the_kernels_size, 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_pattern_fills_its_outputs_and_returns_the_last(device, pattern):
    last = ("output", "norm_out", "quant_out")[min(pattern, 2)]
    for backend, tokens in (("auto", 5), ("trtllm", 0)):
        problem = Fusion(pattern, 1, tokens, 640, torch.bfloat16, device, weight_bias=1.0)
        given, result = problem.run(0, alone(backend))
        problem.check(given)
        assert result is given["norm_out" if backend == "trtllm" and pattern in (4, 9, 11) else last]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_outputs_may_be_left_out(pattern):
    problem = Fusion(pattern, 1, 5, 640, torch.float16)
    _, expected = problem.run(0, alone())
    got = allreduce_fusion(workspace=alone(), **problem.arguments(0) | dict.fromkeys(OUTPUTS[:4]))
    assert got.dtype == expected.dtype and torch.equal(bytes_of(got), bytes_of(expected))


@pytest.mark.parametrize(
    "aliases", [{"norm_out": "input", "residual_out": "residual_in"}, {"residual_out": "input"}], ids=["add", "first"]
)
def test_outputs_may_be_the_inputs_as_in_vllm(aliases):
    problem = Fusion(4, 1, 5, 64, torch.float16)
    given = problem.arguments(0)
    given |= {output: given[source] for output, source in aliases.items()}
    allreduce_fusion(workspace=alone(), **given)
    problem.check(given)


PACKINGS = {7168: (64, 128, 512), 7200: (24, 48), 4096: (256, 512), 768: (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)}
PACKINGS |= {960: (48,), 648: (12,), 640: (64, 128), 624: (48,), 384: (128,), 256: (128,)}


@pytest.mark.parametrize("hidden", PACKINGS)
def test_packed_scales_at_flashinfers_group_sizes(hidden):
    for size, (tokens, dtype) in itertools.product(PACKINGS[hidden], zip((1, 3, 4, 127), HALVES * 2, strict=True)):
        problem = Fusion(9, 1, tokens, hidden, dtype, block_quant_group_size=size)
        problem.gamma[:size] = 0
        solve(problem, 0, alone())


@pytest.mark.parametrize("layout", [None, QuantizationSFLayout.SWIZZLED_128x4, QuantizationSFLayout.LINEAR])
def test_mx_scales_in_each_layout(layout):
    for tokens, hidden in ((1, 32), (128, 128), (200, 288)):
        problem = Fusion(14, 1, tokens, hidden, torch.bfloat16, layout_code=layout)
        problem.gamma[32:64] = 0
        solve(problem, 0, alone())


@pytest.mark.parametrize("pattern", [0, 1, *FIXED, *BY_TOKEN])
@pytest.mark.parametrize("scale", [0.5, torch.tensor(0.5), None], ids=["number", "tensor", "none"])
def test_a_warm_call_is_one_op(pattern, scale):
    workspace, given = alone(), Fusion(pattern, 1, 2, 64, torch.float16, scale_factor=scale).arguments(0)
    allreduce_fusion(workspace=workspace, **given)
    with Recorded() as ops:
        allreduce_fusion(workspace=workspace, **given)
    assert ops.names == ["spanwise::all_reduce_into"]


def test_each_number_keeps_its_own_scale():
    workspace = alone()
    for scale in (0.5, 0.01, 0.5):
        solve(Fusion(4, 1, 2, 64, torch.float16, scale_factor=scale), 0, workspace)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", [0, 4, 9, 11, 14])
def test_it_compiles_whole(pattern):
    torch.compiler.reset()
    # With whole words of tokens, the packed scales have no padding.
    problem = Fusion(pattern, 1, 4, 640, torch.float16, weight_bias=1.0)
    given = problem.arguments(0)
    torch.compile(allreduce_fusion, fullgraph=True, backend="aot_eager")(workspace=alone(), **given)
    problem.check(given)


@pytest.mark.gpu
def test_a_captured_graph_replays_on_two_ranks():
    from benchmarks.local_groups import local_groups

    problems = [Fusion(pattern, 2, 3, 1024, torch.bfloat16, "cuda") for pattern in (0, 4, 9, 11)]
    givens = [[problem.arguments(rank) for problem in problems] for rank in range(2)]
    ranks, workspaces = StreamRanks(2, staging.row_words(2**20)), {}
    with local_groups(2, "staging") as group_of:

        def work(peer_memory, turns=slice(None)):
            rank, group = peer_memory.rank, group_of(peer_memory)
            workspace = workspaces.setdefault(rank, AllReduceFusionWorkspace("mnnvl", group))
            for given in givens[rank][turns]:
                allreduce_fusion(workspace=workspace, **given)

        # One call at a time, since in a rehearsal a rank may give up, and then its next call raises.
        for turn in range(len(problems)):
            ranks.rehearse(functools.partial(work, turns=slice(turn, turn + 1)))
        # Rank 0's workspace has kept the scale. Rank 1 gets a new one, which first meets it under capture.
        workspaces.pop(1)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            ranks.run(work)
    for _ in range(3):
        for problem, *each_ranks in zip(problems, *givens, strict=True):
            for x, given in zip(problem.inputs.normal_(), each_ranks, strict=True):
                given["input"].copy_(x)
        graph.replay()
        for each_problems in givens:
            for problem, given in zip(problems, each_problems, strict=True):
                problem.check(given)


def test_a_workspace_serves_any_size_until_it_is_destroyed():
    workspace = create_allreduce_fusion_workspace("trtllm", 1, 0, 1, 8, torch.float16)
    fits = workspace.is_buffer_size_sufficient
    assert workspace.backend == "trtllm" and fits(tp_size=1, num_tokens=10**6, hidden_dim=8192, dtype=torch.float32)
    assert not fits(2, 1, 8, torch.float16) and not fits(1, 1, 8, torch.int8)
    for step in (workspace.checkpoint_prepare, lambda: workspace.checkpoint_restore(TorchDistBackend())):
        with pytest.raises(NotImplementedError, match="peer memory stays mapped"):
            step()
    for _ in range(2):
        workspace.destroy()
    assert not fits(1, 1, 8, torch.float16)
    with pytest.raises(ValueError, match="workspace has been destroyed"):
        allreduce_fusion(torch.ones(1, 8), workspace, 0)


@pytest.mark.parametrize("name", [name for name in vars(AllReduceFusionPattern) if "FP4" in name or "MoE" in name])
def test_fp4_and_moe_raise(name):
    with pytest.raises(NotImplementedError, match=f"pattern is {name} .* neither FP4 nor MoE"):
        allreduce_fusion(torch.ones(1, 8), alone(), getattr(AllReduceFusionPattern, name))


X = torch.zeros(3, 640, dtype=torch.float16)


@pytest.mark.parametrize(
    ("pattern", "change", "error", "cause"),
    [
        (0, {"pattern": 15}, ValueError, "pattern is 15"),
        (0, {"workspace": X}, TypeError, "workspace is a Tensor"),
        (0, {"input": X[0]}, ValueError, r"input has shape \[640\]"),
        (0, {"input": X.int()}, TypeError, "input is torch.int32"),
        (0, {"output": X[:2]}, ValueError, r"output has shape \[2, 640\]"),
        (1, {"residual_in": None}, ValueError, "residual_in is None"),
        (1, {"rms_gamma": X[0, :8]}, ValueError, r"rms_gamma has shape \[8\]"),
        (1, {"rms_gamma": torch.nn.Parameter(X[0])}, ValueError, "rms_gamma requires a gradient"),
        (1, {"residual_out": X.float()}, TypeError, "residual_out is torch.float32"),
        (1, {"norm_out": X.to("meta")}, ValueError, "norm_out is on meta"),
        (1, {"weight_bias": torch.inf}, ValueError, "weight_bias is inf"),
        (2, {"scale_factor": 0}, ValueError, "scale_factor is 0"),
        (2, {"scale_factor": torch.ones(2)}, ValueError, "must have one element"),
        (2, {"quant_out": X.to(torch.float8_e5m2)}, TypeError, "quant_out is torch.float8_e5m2"),
        (2, {"quant_out": X.T.contiguous().T}, ValueError, "must be contiguous"),
        (10, {"quant_out": X}, TypeError, f"quant_out is torch.float16, and must be {E4M3}"),
        (10, {"scale_out": None}, ValueError, "scale_out is None"),
        (10, {"scale_out": torch.zeros(3)}, ValueError, r"scale_out has shape \[3\]"),
        (8, {"block_quant_group_size": None}, TypeError, "block_quant_group_size must be an int"),
        (8, {"block_quant_group_size": 48}, ValueError, "a multiple of the group size, 48"),
        (8, {"scale_out": torch.zeros(3, 2).int()}, ValueError, r"must have \(1, 4\)"),
        (13, {"layout_code": QuantizationSFLayout.SWIZZLED_8x4}, ValueError, "layout_code is 1"),
        (13, {"scale_out": torch.zeros(60).byte()}, ValueError, "at least 2560"),
    ],
)
def test_bad_arguments_are_named(pattern, change, error, cause):
    with pytest.raises(error, match=cause):
        allreduce_fusion(**Fusion(pattern, 1, *X.shape, X.dtype).arguments(0) | {"workspace": alone()} | change)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: alone("mnnvl-cutedsl"), "backend is 'mnnvl-cutedsl'"),
        (lambda: create_allreduce_fusion_workspace(world_size=2, rank=0), "world_size is 2, which needs a group"),
        (lambda: all_gather_matmul(X, X.T, None, backend="triton"), "backend is 'triton'"),
        (lambda: all_gather_matmul(X[None], X.T, None), r"inp has shape \[1, 3, 640\]"),
        (lambda: all_gather_matmul(X, X, None), r"w has shape \[3, 640\], and must be \[K 640, N\]"),
    ],
)
def test_bad_arguments_of_the_other_calls_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
