"""PyTorch gives a registered op's result a tangent of 0, with no error. No call of ours may pass that on."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import jacfwd, jvp, vmap

import spanwise as sw
from spanwise.compat import fast_hadamard_transform, sdpa, torch_npu

X, W = torch.linspace(-1, 1, 48).view(1, 3, 2, 8), torch.linspace(-1, 2, 64).view(8, 8)
LSE, TABLE = torch.zeros(1, 2, 3), torch.zeros(1, 1, dtype=torch.int32)


def placed():
    return sw.Placement.contiguous(3, None)


DIFFERENTIABLE = {
    "attention": lambda x: sw.attention(X, x, X),
    "attention's sinks": lambda x: sw.attention(X, X, X, sinks=x[0, 0, :, 0]),
    "placed attention": lambda x: sw.attention(X, X, x, placement=placed()),
    "sparse_attention": lambda x: sw.sparse_attention(X, x, None, TABLE.expand(1, 3, 1)),
    "sparse attention's values": lambda x: sw.sparse_attention(X, X, x, TABLE.expand(1, 3, 1)),
    "placed sparse attention": lambda x: sw.sparse_attention(x, X, X, TABLE.expand(1, 3, 1), placement=placed()),
    "indexer_loss": lambda x: sw.indexer_loss(x, X[:, :, 0], X[..., 0], X, X),
    "indexer_loss's weights": lambda x: sw.indexer_loss(X, X[:, :, 0], x[..., 0], X, X, TABLE.expand(1, 3, 1)),
    "placed indexer_loss": lambda x: sw.indexer_loss(X, x[:, :, 0], X[..., 0], X, X, placement=placed()),
    "merge": lambda x: sw.merge([x, X], [LSE, LSE])[0],
    "shard": lambda x: placed().shard(x),
    "unshard": lambda x: placed().unshard(x),
    "exchange": lambda x: sw.exchange(x[:, :, :1], group=None)[0],
    "merge_across": lambda x: sw.merge_across(x, LSE, None)[0],
    "all_gather_matmul": lambda x: sw.all_gather_matmul(x, W, None),
    "matmul_reduce_scatter": lambda x: sw.matmul_reduce_scatter(x, W, None),
    "all_reduce": lambda x: sw.all_reduce(x, None),
    "all_reduce_rms_norm": lambda x: sw.all_reduce_rms_norm(X, x, X[0, 0, 0], None)[0],
    "hadamard": sw.hadamard,
    "sdpa": lambda x: sdpa.scaled_dot_product_attention(X, x, X),
    "hadamard_transform": fast_hadamard_transform.hadamard_transform,
    "npu_all_gather_base_mm": lambda x: torch_npu.npu_all_gather_base_mm(x[0, 0], W, None, 1)[0],
}
OTHERS = {
    "paged_attention": lambda x: sw.paged_attention(X, X, x, TABLE, TABLE[0] + 3)[0],
    "mla_decode": lambda x: sw.mla_decode(x, X[:, :, :1], TABLE, TABLE[0] + 3, scale=1, v_dim=4)[0],
    "mla_sparse": lambda x: sw.mla_sparse(X, x[:, :, :1], TABLE.expand(1, 3, 1), scale=1, v_dim=4)[0],
    "select_keys": lambda x: sw.select_keys(X, x[:, :, 0], X[..., 0], 2),
    "placed select_keys": lambda x: sw.select_keys(x, X[:, :, 0], X[..., 0], 2, placement=placed()),
    "select_slots": lambda x: sw.select_slots(
        x, TABLE.new_zeros(1, 3, 1, 12).byte(), X[..., 0], TABLE, TABLE[0] + 3, 2
    ),
    "hadamard_quantize": lambda x: sw.hadamard_quantize(x, block=8)[1],
}


def with_a_dual(call):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(call(forward_ad.make_dual(X, X))).tangent


WAYS = {
    "dual": with_a_dual,
    "jvp": lambda call: jvp(call, (X,), (X,))[1],
    "jacfwd": lambda call: jacfwd(call)(X).flatten(-4) @ X.flatten(),
    "jvp of vmap": lambda call: jvp(vmap(call), (X[None],), (X[None],))[1][0],
    "jvp of another jvp": lambda call: jvp(lambda x: jvp(lambda y: y + call(x), (W[0, 0],), (W[0, 0],))[0], (X,), (X,))[
        1
    ],
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", DIFFERENTIABLE | OTHERS)
def test_a_tangent_is_true_or_refused(name, way):
    call = (DIFFERENTIABLE | OTHERS)[name]
    call(X)
    if name == "shard":
        assert torch.equal(WAYS[way](call), X)
    else:
        with pytest.raises(TypeError, match="forward-mode tangent"):
            WAYS[way](call)


def test_a_call_on_constants_may_stand_inside_a_jvp():
    for name in ("attention", "merge", "hadamard", "unshard"):
        call = DIFFERENTIABLE[name]
        torch.testing.assert_close(jvp(lambda y, call=call: y * call(X * 1), (X,), (X,))[1], X * call(X))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_tangent_on_the_gradient_is_true_or_refused(name):
    x = X.clone().requires_grad_()
    out = DIFFERENTIABLE[name](x)
    dout = torch.randn_like(out)
    (expected,) = torch.autograd.grad(out, x, dout, retain_graph=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones_like(out), dout)
        if name in ("merge", "shard", "unshard"):
            torch.testing.assert_close(forward_ad.unpack_dual(torch.autograd.grad(out, x, dual)[0]).tangent, expected)
        else:
            with pytest.raises(TypeError, match="the output's gradient has a forward-mode tangent"):
                torch.autograd.grad(out, x, dual)
