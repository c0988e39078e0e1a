"""The back ends under test, and the accuracy contract as an assertion."""

import contextlib
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import spanwise as sw
from spanwise._runtime.torch_private import empty_strided
from spanwise.attention._dropout import survivors
from spanwise.testing._reference import dense_attention

KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Setup(NamedTuple):
    """A back end, with a dtype and dims that it serves. Tests always name it, so no fallback can stand in."""

    backend: str
    dtype: torch.dtype
    dim: int = 64
    v_dim: int | None = None
    on: str | None = None
    softcap: float | None = None
    deterministic: bool = False

    @property
    def options(self):
        return {"softcap": self.softcap, "deterministic": self.deterministic}

    @property
    def device(self):
        return self.on or ("cpu" if self.backend == "torch" else KERNEL_DEVICE)

    def param(self):
        needs_gpu = self.backend == "hopper" or self.on or (self.backend == "triton" and self.dtype == torch.bfloat16)
        marks = [pytest.mark.gpu] * bool(needs_gpu) + [pytest.mark.hopper] * (self.backend == "hopper")
        parts = (self.backend, str(self.dtype).removeprefix("torch."), self.dim, self.v_dim, self.on)
        parts += tuple(name for name, value in self.options.items() if value)
        return pytest.param(self, id="-".join(str(part) for part in parts if part), marks=marks)

    def randn(self, *shape):
        return torch.randn(*shape, device=self.device).to(self.dtype)

    def inputs(self, q_len, k_len=None, *, batch=1, heads=2, kv_heads=None):
        k_len, kv_heads = q_len if k_len is None else k_len, kv_heads or heads
        return (
            self.randn(batch, q_len, heads, self.dim),
            self.randn(batch, k_len, kv_heads, self.dim),
            self.randn(batch, k_len, kv_heads, self.v_dim or self.dim),
        )

    def dout(self, q_len, *, batch=1, heads=2):
        return self.randn(batch, q_len, heads, self.v_dim or self.dim)


TORCH = Setup("torch", torch.float32)
TRITON = Setup("triton", torch.float16)
HOPPER = Setup("hopper", torch.bfloat16, 128)
HOPPER_64 = Setup("hopper", torch.float16)
HOPPER_OTHERS = (
    Setup("hopper", torch.bfloat16, 96, softcap=3.0),
    Setup("hopper", torch.float16, 128, deterministic=True),
    Setup("hopper", torch.float16, 192, 128),
    Setup("hopper", torch.bfloat16, 256, softcap=3.0),
)
"""Between them, every other path through those kernels."""


def over(*setups):
    return pytest.mark.parametrize("setup", [setup.param() for setup in setups])


every_backend = over(TORCH, TRITON, HOPPER, HOPPER_64)
every_kernel = over(TORCH, TRITON, HOPPER, HOPPER_64, *HOPPER_OTHERS)


@contextlib.contextmanager
def poisoned_allocations(integers=None):
    """Fresh buffers hold NaN, or `integers` if given, so an element that no kernel wrote cannot pass by luck."""

    def poisoned(empty):
        def allocate(*args, **kwargs):
            x = empty(*args, **kwargs)
            filler = torch.nan if x.is_floating_point() else integers
            return x if filler is None else x.fill_(filler)

        return allocate

    in_traces = mock.patch.dict(empty_strided, {kind: poisoned(empty) for kind, empty in empty_strided.items()})
    with mock.patch.object(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty)), in_traces:
        yield


def with_gradients(call, tensors, *args):
    """(out, each tensor's gradient), with the output as its own gradient."""
    out = call(*tensors, *args)
    return out.detach(), *torch.autograd.grad(out, tensors, out.detach())


def differentiate(call, tensors, dout, dlse=None):
    """Runs `call(**tensors) -> (out, lse)` and its backward. Returns out, lse and each tensor's gradient, by name."""
    if dout is None and dlse is None:
        return dict(zip(("out", "lse"), call(**tensors), strict=True))
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    out, lse = call(**leaves)
    outputs = [(out, dout), (lse, dlse)]
    outputs = [(y, dy.to(y.dtype)) for y, dy in outputs if dy is not None]
    grads = torch.autograd.grad(
        [y for y, _ in outputs], leaves.values(), [dy for _, dy in outputs], materialize_grads=True
    )
    results = {"out": out, "lse": lse, **{f"d{name}": grad for name, grad in zip(leaves, grads, strict=True)}}
    return {name: x.detach() for name, x in results.items() if x is not None}


def run(setup, q, k, v, mask=None, *, dout, dlse=None, sinks=None, **options):
    """`differentiate` for the public call. The LSE is left out with sinks, unless it has a gradient: see `_api`."""
    return_lse, options = sinks is None or dlse is not None, setup.options | options

    def call(**tensors):
        result = sw.attention(mask=mask, backend=setup.backend, return_lse=return_lse, **tensors, **options)
        return result if return_lse else (result, None)

    with poisoned_allocations():
        return differentiate(call, {"q": q, "k": k, "v": v} | ({} if sinks is None else {"sinks": sinks}), dout, dlse)


def largest(x):
    return x.abs().nan_to_num(nan=torch.inf, posinf=torch.inf).max().item() if x.numel() else 0.0


def assert_within_bound(name, error, allowed):
    assert error <= allowed < torch.inf, f"{name} is off by {error:.3g}, and {allowed:.3g} is allowed"


def pooled(setup, names=("dsinks",)):
    """`for pool in pooled(setup): check(..., pool=pool)` judges the named results over several draws of the values.

    Name only results with one or two degrees of freedom in a head, such as a sink's gradient. They have one rounding
    error and not a largest one: in 16 bits, plain PyTorch's is often near 0 by chance. Every other result is held to
    the bound in each draw. Wider dtypes get one draw.
    """
    pool = {name: [] for name in names}
    for _ in range(8 if names and setup.dtype.itemsize == 2 else 1):
        yield pool
    for name, figures in pool.items():
        if figures:
            assert_within_bound(name, *map(max, zip(*figures, strict=True)))


def few_degrees_of_freedom(visible, *, sinks=None, lse_loss=False):
    """The names for `pooled`, given the bool [B, Hm, Sq, Sk] of what each row sees.

    dQ and dK are made of the scores' gradients. A row's sum to 0, unless a sink or a loss on the LSE frees them.
    """
    free = (visible.sum(3) - int(sinks is None and not lse_loss)).clamp(min=0).sum((0, 2)).max()
    return ("dsinks",) * (sinks is not None) + ("dq", "dk") * (1 <= free.item() <= 2)


def assert_accurate(got, reference, tensors, dout, dlse=None, pool=None):
    """The largest error against float64 is at most twice plain PyTorch's in the same dtype, plus a floor.

    The floor is half a unit in the last place of the largest true value, plus 16 of the dtype that sums are kept in.
    The LSE is held to plain PyTorch's in that wider dtype.
    """
    dtype = tensors["q"].dtype
    wide = torch.float64 if dtype == torch.float64 else torch.float32

    def in_dtype(dtype):
        return differentiate(reference, {name: x.to(dtype) for name, x in tensors.items()}, dout, dlse)

    exact = in_dtype(torch.float64)
    plain = exact if dtype == torch.float64 else in_dtype(dtype)
    lse = plain["lse"] if dtype == wide else reference(**{name: x.detach().to(wide) for name, x in tensors.items()})[1]
    plain = plain | {"lse": lse.float()}
    is_empty = exact["lse"] == -torch.inf
    gradient_size = max((largest(x) for name, x in exact.items() if name.startswith("d")), default=0)
    for name, x in got.items():
        truth, usual = exact[name], plain[name]
        assert x.shape == truth.shape, name
        if name == "lse":
            assert x.dtype == torch.float32
            assert torch.equal(x == -torch.inf, is_empty)
            x, truth, usual = x[~is_empty], truth[~is_empty], usual[~is_empty]
        elif name in ("out", "dq"):
            assert not x.transpose(1, 2)[is_empty].any(), f"{name} is not 0 in an empty row"
        size = max(1, gradient_size if name.startswith("d") else largest(truth))
        own, sums = (torch.float32, torch.float32) if name == "lse" else (dtype, wide)
        floor = torch.finfo(own).eps / 2 * largest(truth) + 16 * torch.finfo(sums).eps * size
        figures = largest(x - truth), 2 * largest(usual - truth) + floor
        if pool and name in pool:
            pool[name].append(figures)
        else:
            assert_within_bound(name, *figures)


def dropout_factors(seed, dropout, batch, heads, q_len, k_len):
    axes = torch.meshgrid(*(torch.arange(n, dtype=torch.int32) for n in (batch, heads, q_len, k_len)), indexing="ij")
    return survivors(torch.tensor(seed), dropout, *axes).double() / (1 - dropout)


def alibi_slopes(*shape, device="cpu"):
    """From 1/512 to 1/8, so that far keys still count."""
    return (torch.rand(*shape, device=device) * -6 - 3).exp2()


def alibi_bias(slopes, q_len, k_len):
    """float64 [*slopes.shape, q_len, k_len]."""
    distances = torch.arange(k_len - q_len, k_len)[:, None] - torch.arange(k_len)
    return -slopes.double()[..., None, None] * distances.abs().to(slopes.device)


def check(setup, q, k, v, mask=None, *, visible=None, dout=None, lse_loss=False, sinks=None, runner=run, **options):
    """Runs the public call forward and backward, holds it to the accuracy contract, and returns its results.

    With a `judge`, only that rank computes the reference, and the others must have its results bit for bit.
    """
    batch, q_len, heads, _ = q.shape
    k_len = k.shape[1]
    dout = setup.randn(batch, q_len, heads, v.shape[3]) if dout is None else dout
    dlse = setup.randn(batch, heads, q_len) if lse_loss else None
    pool, judge = options.pop("pool", None), options.pop("judge", None)
    got = runner(setup, q, k, v, mask, dout=dout, dlse=dlse, sinks=sinks, **options)
    assert got["out"].dtype == options.get("out_dtype", q.dtype)
    if judge is not None:
        for name, x in got.items():
            judged = x.clone(memory_format=torch.contiguous_format)
            dist.broadcast(judged, judge)
            assert torch.equal(x, judged), f"{name} holds NaN, or differs from rank {judge}'s"
        if dist.get_rank() != judge:
            return got

    if visible is None:
        visible = torch.ones(1, 1, q_len, k_len, dtype=torch.bool) if mask is None else mask.to_dense()
    visible = visible.to(q.device).tril(k_len - q_len if options.get("causal") else k_len)
    same = {"scale": options.get("scale"), "softcap": options.get("softcap", setup.softcap)}
    if "alibi_slopes" in options:
        same["bias"] = alibi_bias(options["alibi_slopes"], q_len, k_len)
    if options.get("dropout"):
        same["dropout_factors"] = dropout_factors(options["seed"], options["dropout"], batch, heads, q_len, k_len).to(
            q.device
        )
    tensors = {"q": q, "k": k, "v": v} | ({} if sinks is None else {"sinks": sinks})
    assert_accurate(
        got, lambda **tensors: dense_attention(visible=visible, **tensors, **same), tensors, dout, dlse, pool
    )
    return got
