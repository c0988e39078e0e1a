import math

import pytest
import torch

import spanwise as sw
from spanwise.testing._reference import dense_attention
from tests.helpers import TORCH, assert_accurate, differentiate, every_backend


def part(value, lse):
    return torch.full((1, 1, 1, 2), value, requires_grad=True), torch.full((1, 1, 1), lse, requires_grad=True)


def merge_with_gradients(*parts, sinks=None):
    outs, lses = zip(*parts, strict=True)
    out, lse = sw.merge(outs, lses, sinks=sinks)
    grads = torch.autograd.grad((out, lse), outs + lses, (torch.ones_like(out), torch.ones_like(lse)))
    return out.flatten()[0].item(), lse.item(), [grad.flatten()[0].item() for grad in grads]


@pytest.mark.slow_except("torch-")
@every_backend
def test_merged_parts_equal_one_call(setup):
    q, k, v = setup.inputs(200, heads=4, kv_heads=2)
    visible = sw.masks.documents([60, 130], length=200, device=setup.device).to_dense()

    def in_parts(q, k, v, sinks):
        options = {"return_lse": True, "out_dtype": torch.float32, "backend": setup.backend}
        parts = [
            sw.attention(q, k[:, keys], v[:, keys], sw.Mask.from_dense(visible[..., keys]), **options)
            for keys in (slice(0, 30), slice(30, 140), slice(140, 200))
        ]
        first = sw.merge(*zip(*parts[:2], strict=True))
        return sw.merge(*zip(first, parts[2], strict=True), sinks=sinks)

    tensors = {"q": q, "k": k, "v": v, "sinks": setup.randn(4).float()}
    dout, dlse = torch.randn_like(q), setup.randn(1, 4, 200)
    got = differentiate(in_parts, tensors, dout, dlse)
    assert_accurate(got, lambda **x: dense_attention(**x, visible=visible), tensors, dout, dlse)


@pytest.mark.parametrize("sinks", [None, torch.tensor([1.0]), torch.tensor([-math.inf])])
@pytest.mark.parametrize("empty", [-math.inf, math.inf])
def test_two_empty_parts_stay_empty(sinks, empty):
    assert merge_with_gradients(part(0.0, empty), part(0.0, empty), sinks=sinks) == (0, -math.inf, [0] * 4)


def test_distant_lses_do_not_overflow():
    out, lse, grads = merge_with_gradients(part(1.0, 0.0), part(2.0, 100.0))
    assert (out, lse, grads) == (2, 100, pytest.approx([0, 1, 0, 1]))


@pytest.mark.parametrize("empty", [-math.inf, math.inf])
def test_nan_in_an_empty_part_is_ignored(empty):
    assert merge_with_gradients(part(math.nan, empty), part(3.0, 1.0)) == (3, 1, [0, 1, 0, 1])


def test_an_infinite_sink_takes_all_the_weight():
    assert merge_with_gradients(part(3.0, 1.0), sinks=torch.tensor([math.inf])) == (0, 1, [0, 1])


@pytest.mark.parametrize("bad", [(math.nan, 0.0), (1.0, math.nan)])
def test_nan_in_a_real_part_stays(bad):
    assert math.isnan(merge_with_gradients(part(*bad), part(3.0, 1.0))[0])


@pytest.mark.slow
def test_opcheck_and_compile():
    outs = [torch.randn(1, 5, 2, 3, dtype=torch.bfloat16, requires_grad=True) for _ in range(2)]
    lses = [torch.randn(1, 2, 5, requires_grad=True) for _ in range(2)]
    sinks = torch.randn(2, requires_grad=True)
    torch.library.opcheck(torch.ops.spanwise.merge, (outs, lses, sinks))
    compiled = torch.compile(sw.merge, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(outs, lses, sinks=sinks), sw.merge(outs, lses, sinks=sinks), rtol=0, atol=0)


def test_bad_input_names_its_cause():
    out, lse = sw.attention(*TORCH.inputs(5), return_lse=True)
    for error, message, arguments in [
        (ValueError, "at least 1", ([], [])),
        (ValueError, "outs has 2 tensors and lses 1", ([out, out], [lse])),
        (TypeError, "outs must be a list", (out, [lse])),
        (ValueError, r"lses\[0\] has shape \[1, 5, 2\], and needs \[1, 2, 5\]", ([out], [lse.mT])),
        (TypeError, r"outs\[1\] is torch.float16", ([out, out.half()], [lse, lse])),
    ]:
        with pytest.raises(error, match=message):
            sw.merge(*arguments)
