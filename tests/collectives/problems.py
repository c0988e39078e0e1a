"""Problems for the kernels over peer memory. Every rank draws all the ranks' inputs, and checks its own results."""

import functools

import torch

import spanwise as sw


def same_bits(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(*(x.flatten().view(torch.uint8) for x in (a, b)))


class Exchange:
    def __init__(self, size, device, rows):
        shapes = {torch.float16: (rows, size, 520), torch.uint8: (size, 3), torch.complex64: (2, 1, size, 1)}
        self.tensors = [
            torch.randint(256, (size, *shape[:-1], shape[-1] * dtype.itemsize)).byte().view(dtype).to(device)
            for dtype, shape in shapes.items()
        ]

    def inputs(self, rank):
        return [x[rank] for x in self.tensors]

    def check(self, rank, results):
        for got, x in zip(results, self.tensors, strict=True):
            assert same_bits(got, x.select(-2, rank).movedim(0, -2).contiguous())


class Merge:
    """The first row sees no key anywhere, and the second only on rank 0. What the others hold there is NaN.

    Every other rank marks such a row with an LSE of +inf.
    """

    def __init__(self, size, device, dtype, batch, tokens, heads, dim, has_sinks):
        self.outs = torch.randn(size, batch, size * heads, tokens, dim).to(device, dtype).transpose(2, 3)
        self.lses = (torch.randn(size, batch, size * heads, tokens) * 20).to(device)
        self.lses[:, 0, :, 0] = self.lses[1:, 1, :, 0] = -torch.inf
        self.outs[:, 0, 0] = self.outs[1:, 1, 0] = torch.nan
        self.sinks = (torch.randn(size, heads) * 20).to(device) if has_sinks else [None] * size
        self.heads = heads

    def inputs(self, rank):
        lse = self.lses[rank]
        return self.outs[rank], lse.where(lse.isfinite(), -lse) if rank % 2 else lse, self.sinks[rank]

    def check(self, rank, results):
        own = slice(rank * self.heads, (rank + 1) * self.heads)
        outs, lses = self.outs[:, :, :, own].double(), self.lses[:, :, own].double()
        out, lse = sw.merge(outs.unbind(), lses.unbind(), sinks=self.sinks[rank])
        torch.testing.assert_close(results, (out.to(self.outs.dtype), lse))


class Product:
    """Small integers and powers of two, so that every sum is exact in any order and only the last step rounds."""

    def __init__(self, size, device, dtype, m, k, n, is_k_major, is_scaled):
        self.x, self.w = (torch.randint(-4, 5, (size, *shape)).to(device).double() for shape in ((size * m, k), (k, n)))
        self.x_scale, self.w_scale = (
            -(2.0 ** torch.randint(-1, 2, (size, *shape))).to(device) for shape in ((size * m, 1), (1, n))
        )
        self.bias = (torch.randint(-8, 8, (size, n)) / 4).to(device)
        self.left, self.right = self.x.to(dtype), self.w.to(dtype)
        self.right = self.right.mT.contiguous().mT if is_k_major else self.right
        self.m, self.is_scaled = m, is_scaled

    def _own(self, rank):
        return slice(rank * self.m, (rank + 1) * self.m)

    def _inputs(self, rank, owner, rows):
        scales = {"x_scale": self.x_scale[owner, rows], "w_scale": self.w_scale[rank], "bias": self.bias[rank]}
        options = scales if self.is_scaled else dict.fromkeys(scales)
        return {"x": self.left[owner, rows], "w": self.right[rank], "out_dtype": torch.float16, **options}

    def gather_inputs(self, rank):
        return self._inputs(rank, 0, self._own(rank))

    def scatter_inputs(self, rank):
        return self._inputs(rank, rank, slice(None))

    def check_gather(self, rank, results):
        out = self.x[0] @ self.w[rank]
        out = out * self.x_scale[0] * self.w_scale[rank] + self.bias[rank] if self.is_scaled else out
        assert torch.equal(results[0], out.half()) and same_bits(results[1], self.left[0])

    def check_scatter(self, rank, result):
        out = self.x @ self.w
        out = (out * self.x_scale * self.w_scale).sum(0) + self.bias[rank] if self.is_scaled else out.sum(0)
        assert torch.equal(result, out[self._own(rank)].half())


def merges(size, device):
    """Of one piece, of more pieces than lanes, and of rows that are wider than a piece."""
    yield Merge(size, device, torch.float16, 2, 3, 2, 40, True)
    yield Merge(size, device, torch.float32, 5, 1, 3, 512, False)
    yield Merge(size, device, torch.float32, 2, 1, 1, 1100, True)


def products(size, device):
    """Tiles that span ranks and tiles within one, both layouts, and sizes that TMA cannot address."""
    yield Product(size, device, torch.int8, 1, 48, 16, True, True)
    yield Product(size, device, torch.float16, 3, 21, 7, False, True)
    # With nothing to fuse, a short shard is gathered and then multiplied. A long one is still fused.
    yield Product(size, device, torch.float16, 130, 136, 40, False, False)
    yield Product(size, device, torch.float16, 520, 24, 8, False, False)
    yield Product(size, device, torch.float8_e4m3fn, 20, 144, 272, True, True)
    yield Product(size, device, torch.int8, 70, 1000, 32, False, True)
    for m, k, n in ((0, 16, 8), (2, 0, 8), (2, 16, 0)):
        yield Product(size, device, torch.float16, m, k, n, True, True)
    if device == "cuda":
        yield Product(size, device, torch.bfloat16, 64, 512, 256, True, False)


class Reduction:
    """With a `residual_dtype` a norm follows. The terms have unlike sizes, so another order would give other bits."""

    def __init__(self, size, device, dtype, shape, residual_dtype=None, quantize=False):
        self.xs = (torch.randn(size, *shape) * 2.0 ** torch.randint(-12, 4, (size, *shape))).to(device, dtype)
        if size > 2:
            self.xs[2] = torch.where(torch.rand(shape).to(device) < 0.3, -self.xs[0], self.xs[2])
        self.total = functools.reduce(torch.add, self.xs.to(torch.promote_types(dtype, torch.float32))).to(dtype)
        self.residuals, self.quantize = None, quantize
        if residual_dtype:
            self.residuals = torch.randn(size, *shape).to(device, residual_dtype)
            self.weights = torch.randn(size, shape[-1]).to(device, residual_dtype)

    def run(self, rank, group, backend, tokens=...):
        x = self.xs[rank][tokens]
        if self.residuals is None:
            return [sw.all_reduce(x, group, backend=backend)]
        options = {"eps": 1e-5, "quantize": self.quantize, "backend": backend}
        out, hidden = sw.all_reduce_rms_norm(x, self.residuals[rank][tokens], self.weights[rank], group, **options)
        return [hidden, *out] if self.quantize else [hidden, out]

    def check(self, rank, results):
        if self.residuals is None:
            assert same_bits(results[0], self.total)
            return
        hidden = self.residuals[rank] + self.total
        assert same_bits(results[0], hidden)
        exact = torch.rms_norm(hidden.double(), hidden.shape[-1:], self.weights[rank].double(), 1e-5)
        if not self.quantize:
            return torch.testing.assert_close(results[1], exact.to(self.xs.dtype))
        values, scales = results[1:]
        assert (values.dtype, scales.dtype) == (torch.float8_e4m3fn, torch.float32)
        rounding = max(torch.finfo(self.xs.dtype).eps, 1e-6)
        torch.testing.assert_close(448 * scales.double(), exact.abs().amax(-1, keepdim=True), rtol=rounding, atol=0)
        torch.testing.assert_close(values.double(), exact / scales, rtol=2**-4 + rounding, atol=2**-10 * (1 + rounding))


def reductions(size, device, backend):
    """One element, odd sizes, many short tokens, and tokens that are wider than a tile."""
    short = torch.float16 if (device, backend) == ("cpu", "triton") else torch.bfloat16
    for dtype, shape in ((short, ()), (torch.float32, (3, 1, 7)), (short, (1, 8192)), (short, (0, 8))):
        yield Reduction(size, device, dtype, shape)
    yield Reduction(size, device, torch.float16, (2, 1, 2880), torch.float16)
    yield Reduction(size, device, short, (67, 500), torch.float32, quantize=True)
    yield Reduction(size, device, torch.float32, (77,), torch.float32)
    yield Reduction(size, device, short, (2, 12288), short, quantize=True)
    yield Reduction(size, device, short, (0, 16), short)
