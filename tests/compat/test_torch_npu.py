"""Its case on 8 ranks is in tests/collectives/test_ranks.py."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from spanwise.compat.torch_npu import npu_all_gather_base_mm
from tests.helpers import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bias_dtype", [torch.int32, torch.float16])
@pytest.mark.parametrize("has_x1_scale", [False, True])
def test_the_bias_precedes_the_scales(device, bias_dtype, has_x1_scale):
    x1, x2, bias = (torch.randint(-10, 10, shape, device=device) for shape in ((16, 512), (512, 256), (256,)))
    x1_scale, x2_scale = (-(2.0 ** torch.randint(-2, 2, shape, device=device)) for shape in ((16, 1), (1, 256)))
    options = {"x2_scale": x2_scale, "x1_scale": x1_scale if has_x1_scale else None, "bias": bias.to(bias_dtype)}
    out, gathered = npu_all_gather_base_mm(x1.char(), x2.char(), None, 1, gather_output=False, **options)
    expected = (x1.double() @ x2.double() + bias) * x2_scale * (x1_scale if has_x1_scale else 1)
    assert out.dtype == torch.bfloat16 and torch.equal(out, expected.bfloat16())
    assert gathered.shape == (0,) and gathered.dtype == torch.int8


def test_an_integer_bias_is_added_exactly():
    x1, bias = torch.full((1, 2001), 127, dtype=torch.int8), torch.tensor([3 - 2001 * 127**2], dtype=torch.int32)
    out, _ = npu_all_gather_base_mm(x1, x1.T, None, 1, bias=bias, x2_scale=torch.ones(1, 1))
    assert out.item() == 3


def test_an_int64_scale_holds_a_float32_and_gives_float16():
    x, scale = torch.tensor([[3, 4]], dtype=torch.int8), torch.tensor([[0x4000_3F00_0000, 0x4000_C040_0000]])
    out, _ = npu_all_gather_base_mm(x, torch.eye(2, dtype=torch.int8), None, 1, x2_scale=scale)
    assert out.dtype == torch.float16 and out.tolist() == [[1.5, -12]]


def test_the_first_argument_has_two_names():
    x, others = torch.randn(2, 2), {"x2": torch.eye(2), "hcom": None, "world_size": 1}
    assert all(torch.equal(npu_all_gather_base_mm(**{name: x}, **others)[0], x) for name in ("x1", "input"))
    with pytest.raises(TypeError, match="give only one"):
        npu_all_gather_base_mm(x, input=x, **others)


def test_floats_are_differentiable():
    x1, x2, bias = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 4), (4, 5), (5,)))
    torch.testing.assert_close(npu_all_gather_base_mm(x1, x2, None, 1, bias=bias), (x1 @ x2 + bias, x1))
    assert torch.autograd.gradcheck(lambda a, b, c: npu_all_gather_base_mm(a, b, None, 1, bias=c), (x1, x2, bias))


def test_a_group_is_found_by_its_hccl_name_and_no_communicator_is_made():
    def group(name, size):
        backend = SimpleNamespace(get_hccl_comm_name=mock.Mock(return_value=name))
        found = mock.Mock(dist.ProcessGroup, group_name=str(size), _device_types=["npu"])
        found.size.return_value, found._get_backend.return_value = size, backend
        return found

    groups, x = [group("", 2), group("hccl_world", 4)], torch.zeros(2, 2)
    with (
        mock.patch.dict(dist.distributed_c10d._world.pg_map, dict.fromkeys(groups)),
        mock.patch.object(dist, "get_rank", return_value=3),
        pytest.raises(ValueError, match="world_size is 2, but hcom's group has 4"),
    ):
        npu_all_gather_base_mm(x, x, "hccl_world", 2)
    groups[0]._get_backend().get_hccl_comm_name.assert_called_once_with(3, init_comm=False)


X, SCALE = torch.zeros(2, 2, dtype=torch.int8), torch.ones(1, 2)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"hcom": "nobody"}, ValueError, "hcom is 'nobody'"),
        ({"gather_index": 1}, ValueError, "gather_index is 1"),
        ({"comm_turn": 2}, ValueError, "comm_turn is 2"),
        ({"comm_mode": "ccu"}, ValueError, "comm_mode is 'ccu'"),
        ({"x1": X[None]}, ValueError, "x1 has shape"),
        ({"x2": X.half()}, TypeError, "x2 is torch.float16"),
        ({"x2_scale": None}, ValueError, "needs x2_scale"),
        ({"x1": X.half(), "x2": X.half()}, ValueError, "x2_scale is for int8"),
        ({"x1_scale": SCALE}, ValueError, r"x1_scale has shape \[1, 2\]"),
        ({"bias": X[0]}, TypeError, "bias is torch.int8"),
        ({"output_dtype": torch.int8}, TypeError, "output_dtype is torch.int8"),
    ],
)
def test_bad_arguments_are_named(change, error, cause):
    with pytest.raises(error, match=cause):
        npu_all_gather_base_mm(**{"x1": X, "x2": X, "hcom": None, "world_size": 1, "x2_scale": SCALE} | change)
