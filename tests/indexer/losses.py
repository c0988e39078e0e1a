"""Layers with an indexer, losses drawn for them, and a dense reference that shares no code with a back end."""

from typing import NamedTuple

import pytest
import torch

import spanwise as sw
from tests.helpers import KERNEL_DEVICE, assert_within_bound, largest, over, poisoned_allocations
from tests.indexer.searches import marks_of, name_of, visibility
from tests.sparse.problems import random_entries, times_seen

TRAINED = ("index_q", "index_k", "weights")


def attention_scores(q, k, counts, scale=None):
    """[B, H, Sq, Sk], with products in q's dtype, as a model's eager layer has them. `counts` is [B, Sq, Sk]."""
    scores = torch.einsum("bihgd,bjhd->bhgij", q.unflatten(2, (k.shape[2], -1)), k).flatten(1, 2)
    scores = (scores * (q.shape[3] ** -0.5 if scale is None else scale)).to(torch.promote_types(q.dtype, torch.float32))
    return scores + counts[:, None].to(scores.dtype).log()


def dense_reference(index_q, index_k, weights, logits, counts):
    """(the losses, the scores' mean under p). `logits` is `attention_scores`, and then any others in their softmax."""
    is_empty = ~counts.any(2, keepdim=True)
    target = logits.softmax(3)[..., : counts.shape[2]].sum(1)
    target = (target / target.sum(2, keepdim=True)).masked_fill(is_empty, 0)
    products = torch.einsum("bihd,bjd->bihj", index_q, index_k).relu()
    scores = torch.einsum("bih,bihj->bij", weights.to(products.dtype), products).to(target.dtype)
    # An empty row is computed as if it saw every key, which keeps NaN out of its gradient.
    logs = (scores + (counts + is_empty).to(scores.dtype).log()).log_softmax(2).masked_fill(counts == 0, 0)
    return (torch.xlogy(target, target) - target * logs).sum(2), (target * scores).sum(2)


def differentiate(call, tensors, dlosses):
    """The losses, and the gradient of each of `TRAINED`, by name."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    losses = call(*leaves)
    grads = torch.autograd.grad(losses, leaves, dlosses.to(losses.dtype))
    return {"losses": losses.detach()} | dict(zip(TRAINED, grads, strict=True))


class Layer(NamedTuple):
    """A back end, and a shape that it serves. Tests always name the back end, so no fallback can stand in."""

    backend: str
    dtype: torch.dtype
    heads: int
    kv_heads: int
    dim: int
    index_heads: int
    index_dim: int
    dense: bool = False
    """Whether the loss is over all the keys that a row sees."""
    deterministic: bool = False
    on: str | None = None

    @property
    def device(self):
        return self.on or ("cpu" if self.backend == "torch" else KERNEL_DEVICE)

    def param(self):
        parts = [self.backend, "dense" if self.dense else "selected", name_of(self.dtype)]
        parts += [f"{self.heads}on{self.kv_heads}x{self.dim}", f"by{self.index_heads}x{self.index_dim}"]
        name = "-".join(filter(None, [*parts, self.deterministic and "deterministic", self.on]))
        return pytest.param(self, id=name, marks=marks_of(self.backend, self.on, self.dtype))

    def rows(self, on_a_gpu=70, elsewhere=4):
        """A count of queries. The interpreter and the emulator take them one by one."""
        return on_a_gpu if self.device == "cuda" or self.backend == "torch" else elsewhere

    def randn(self, *shape):
        return torch.randn(*shape, device=self.device).to(self.dtype)

    def select(self, q_len, k_len, n, batch=1):
        return random_entries((batch, q_len, n), k_len).to(self.device)

    def draw(self, q_len, k_len, n=90, mask=None, *, batch=1, **options):
        """The ReLU's gradient jumps at 0, so the indexer's q and k are sixteenths, whose products float32 holds."""
        index_q = self.randn(batch, q_len, self.index_heads, self.index_dim)
        index_k = self.randn(batch, k_len, self.index_dim)
        weights = self.randn(batch, q_len, self.index_heads) * (self.index_heads * self.index_dim) ** -0.5
        return Problem(
            self,
            (index_q * 16).round() / 16,
            (index_k * 16).round() / 16,
            weights.to(torch.promote_types(self.dtype, torch.float32)),
            self.randn(batch, q_len, self.heads, self.dim) * 2,
            self.randn(batch, k_len, self.kv_heads, self.dim),
            None if self.dense else self.select(q_len, k_len, n, batch),
            mask,
            torch.randn(batch, q_len, device=self.device),
            options,
        )


class Problem(NamedTuple):
    """One call's arguments, and its result's gradient."""

    layer: Layer
    index_q: torch.Tensor
    index_k: torch.Tensor
    weights: torch.Tensor
    q: torch.Tensor
    k: torch.Tensor
    indices: torch.Tensor | None
    mask: sw.Mask | None
    dlosses: torch.Tensor
    options: dict
    others: torch.Tensor | None = None
    """[B, H, Sq, any]: the logits that share each head's softmax with the keys. Only the reference reads them."""

    @property
    def trained(self):
        return self.index_q, self.index_k, self.weights

    @property
    def counts(self):
        """int64 [B, Sq, Sk]: how often each row counts each key."""
        if self.indices is None:
            return visibility(self.mask, self.q, self.k).long()
        return times_seen(self.indices, 1, self.k.shape[1], self.mask)[:, 0]

    def with_options(self, **options):
        return self._replace(options=self.options | options)

    def sharing_its_softmax(self, *given):
        """`given` names keywords among "lse", "window_lse" and "sinks", or is "joint lse": one that counts a window.

        The window's logits and the sinks take from next to none of a head's weight to most of it.
        """
        (batch, q_len, heads, _), wide = self.q.shape, self.weights.dtype
        keys = attention_scores(self.q.double(), self.k.double(), self.counts, self.options.get("scale"))
        window = (self.layer.randn(batch, heads, q_len, 5) + self.layer.randn(batch, heads, q_len, 1) * 3 + 4).double()
        sinks = (self.layer.randn(heads) * 3 + 6).double()
        others = [window] * ("window_lse" in given or "joint lse" in given)
        others += [sinks[:, None, None].expand(batch, -1, q_len, 1)] * ("sinks" in given)
        values = {"lse": keys.logsumexp(3), "window_lse": window.logsumexp(3), "sinks": sinks}
        values["joint lse"] = torch.cat((keys, window), 3).logsumexp(3)
        options = {name.removeprefix("joint "): values[name].to(wide) for name in given}
        return self.with_options(**options)._replace(others=torch.cat(others, 3) if others else None)

    def loss(self, index_q, index_k, weights):
        options = {"deterministic": self.layer.deterministic, "backend": self.layer.backend} | self.options
        return sw.indexer_loss(index_q, index_k, weights, self.q, self.k, self.indices, self.mask, **options)

    def run(self):
        with poisoned_allocations():
            return differentiate(self.loss, self.trained, self.dlosses)

    def reference(self, dtype, result=0):
        counts = self.counts
        logits = attention_scores(self.q.to(dtype), self.k.to(dtype), counts, self.options.get("scale"))
        logits = logits if self.others is None else torch.cat((logits, self.others.to(logits.dtype)), 3)
        tensors = [x.to(dtype) for x in self.trained]
        return differentiate(lambda *tensors: dense_reference(*tensors, logits, counts)[result], tensors, self.dlosses)

    def judge(self, got):
        """The accuracy contract. An empty row, and a key that no row counts, must have exactly 0.

        A result's floor is half a unit in the last place of its largest true value, plus 16 of float32's in the same
        result of the scores' mean. The loss is a difference of that mean and a like term, and they may cancel.
        """
        exact, plain, counts = self.reference(torch.float64), self.reference(self.q.dtype), self.counts
        dtypes = {"losses": torch.float32} | {name: getattr(self, name).dtype for name in TRAINED}
        sums, terms = torch.promote_types(self.q.dtype, torch.float32), self.reference(torch.float64, 1)
        for name, x in got.items():
            truth = exact[name]
            assert (x.shape, x.dtype) == (truth.shape, dtypes[name]), name
            assert not x[~counts.any(1 if name == "index_k" else 2)].any(), f"{name} is not 0 where nothing is seen"
            size = max(largest(truth), largest(terms[name]))
            floor = torch.finfo(x.dtype).eps / 2 * largest(truth) + 16 * torch.finfo(sums).eps * size
            assert_within_bound(name, largest(x - truth), 2 * largest(plain[name] - truth) + floor)
        return got

    def check(self):
        return self.judge(self.run())


def and_dense(*layers):
    return tuple(layer._replace(dense=dense) for layer in layers for dense in (False, True))


TORCH = Layer("torch", torch.float32, 6, 2, 24, 3, 20)
TRITON = Layer("triton", torch.float16, 8, 2, 64, 24, 40)
HOPPER = Layer("hopper", torch.bfloat16, 64, 1, 576, 32, 128)
HOPPER_512 = Layer("hopper", torch.float16, 128, 1, 512, 64, 128)

KERNELS = and_dense(TRITON, HOPPER)
ON_A_GPU = tuple(layer._replace(on="cuda") for layer in KERNELS)

every_selected = over(TORCH, TRITON, HOPPER)
every_route = over(*and_dense(TORCH), *KERNELS)
