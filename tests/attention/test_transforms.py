"""Attention under `torch.func`."""

import pytest
import torch
from torch.func import grad, jacrev, vjp, vmap

import spanwise as sw
from spanwise.testing._reference import dense_attention
from tests.helpers import HOPPER, TORCH, TRITON, over

# PyTorch warns where it has to loop over the samples.
pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")
SMALL = TORCH._replace(dim=8, v_dim=4, dtype=torch.float64)
SAMPLES, LENGTH = 3, 70


def per_sample(loss, inputs, mapped):
    """With ordinary autograd, one sample at a time."""
    rows = []
    for i in range(SAMPLES):
        own = [x if axis is None else x.select(axis, i) for x, axis in zip(inputs, mapped, strict=True)]
        leaves = [x.detach().requires_grad_() for x in own]
        rows.append(torch.autograd.grad(loss(*leaves), leaves))
    return tuple(map(torch.stack, zip(*rows, strict=True)))


def samples(setup, mapped):
    draws = [(*setup.inputs(LENGTH, batch=2, heads=4, kv_heads=2), setup.randn(4).float()) for _ in range(SAMPLES)]
    return [xs[0] if axis is None else torch.stack(xs, axis) for *xs, axis in zip(*draws, mapped, strict=True)]


def make_mask(kind, device):
    heads = {"one mask": 1, "KV heads": 2, "query heads": 4}.get(kind)
    return heads and sw.masks.eviction(torch.randint(LENGTH, (2, heads, LENGTH)), device=device)


@over(SMALL, TRITON._replace(on="cuda", dtype=torch.float32), HOPPER._replace(deterministic=True))
@pytest.mark.parametrize("mapped", [(0, 0, 0, None), (2, None, None, 1), (None, None, 4, None)], ids=str)
@pytest.mark.parametrize("kind", ["no mask", "one mask", "KV heads", "query heads"])
@pytest.mark.parametrize("return_lse", [False, True])
def test_per_sample_gradients(setup, mapped, kind, return_lse):
    inputs, mask, weights = samples(setup, mapped), make_mask(kind, setup.device), setup.dout(LENGTH, heads=4)
    options = {"causal": True, "return_lse": return_lse, "backend": setup.backend, **setup.options}

    def loss(q, k, v, sinks):
        result = sw.attention(q, k, v, mask, sinks=sinks, **options)
        return (result[0] * weights).sum() + result[1].clamp(min=-9).sum() if return_lse else (result * weights).sum()

    got = vmap(grad(loss, (0, 1, 2, 3)), mapped)(*inputs)
    for x, expected in zip(got, per_sample(loss, inputs, mapped), strict=True):
        # Sums are taken in another order.
        torch.testing.assert_close(x, expected, rtol=0, atol=2 * torch.finfo(x.dtype).eps * expected.abs().max() + 1e-6)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_each_sample_may_have_its_own_documents():
    q, k, v, _ = samples(SMALL, (0, 0, 0, None))
    positions = torch.arange(LENGTH) % torch.tensor([[9], [20], [LENGTH]])

    def loss(q, k, v, positions):
        return sw.attention(q, k, v, sw.masks.documents(position_ids=positions)).square().sum()

    expected = torch.stack([grad(loss, 1)(*each) for each in zip(q, k, v, positions, strict=True)])
    torch.testing.assert_close(vmap(grad(loss, 1))(q, k, v, positions), expected)


def test_dropout_follows_vmaps_randomness():
    inputs = samples(SMALL, (0, 0, 0, None))[:3]

    def seeded(q, k, v):
        return sw.attention(q, k, v, dropout=0.5, seed=7).square().sum()

    torch.testing.assert_close(vmap(grad(seeded, (0, 1, 2)))(*inputs), per_sample(seeded, inputs, (0, 0, 0)))
    alike = [x[:1].expand_as(x) for x in inputs]
    for randomness in ("same", "different"):
        got = vmap(grad(lambda *x: sw.attention(*x, dropout=0.5).sum(), 2), randomness=randomness)(*alike)
        assert torch.equal(got[0], got[1]) == (randomness == "same")


def test_vmap_under_ordinary_autograd_and_jacobians():
    q, k, v = SMALL.inputs(5)
    visible = sw.masks.causal(5).to_dense()
    ours, dense = lambda k: sw.attention(q, k, v, causal=True), lambda k: dense_attention(q, k, v, visible)[0]
    torch.testing.assert_close(jacrev(ours)(k), jacrev(dense)(k))
    torch.testing.assert_close(vjp(ours, k)[1](v), vjp(dense, k)[1](v))
    keys = torch.stack((k, -k)).requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(vmap(f)(keys).square().sum(), keys) for f in (ours, dense)))


def test_second_derivatives_are_refused():
    q, k, v = SMALL.inputs(5)

    def loss(k):
        return sw.attention(q, k, v).square().sum()

    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jacrev(grad(loss))(k)
    with pytest.raises(TypeError, match="forward-mode tangent"):
        torch.func.hessian(loss)(k)
