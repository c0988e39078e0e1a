"""Bad arguments, the choice of back end, dropout's generator, and life without Triton."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import spanwise as sw
from spanwise.attention._backends import load
from spanwise.attention._torch._scores import RowTile
from tests.helpers import HOPPER, TORCH, dropout_factors, over

X = torch.zeros(2, 8, 4, 16)


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (TypeError, "k must be a tensor", {"k": None}),
        (TypeError, "q is torch.int32", {"q": X.int()}),
        (TypeError, "v is torch.float16, and must match", {"v": X.half()}),
        (ValueError, "q has shape .* needs 4 axes", {"q": X[0]}),
        (ValueError, "k is on meta", {"k": X.to("meta")}),
        (ValueError, "k has batch size 1", {"k": X[:1]}),
        (ValueError, "k has head dim 8", {"k": X[..., :8]}),
        (ValueError, "v has head dim 513", {"v": torch.zeros(2, 8, 4, 513)}),
        (ValueError, "k has 3 heads, which does not divide q's 4", {"k": X[:, :, :3], "v": X[:, :, :3]}),
        (ValueError, "v has 7 tokens", {"v": X[:, :7]}),
        (ValueError, "q's length is 16,777,217 tokens", {"q": X[:, :1].expand(2, 2**24 + 1, 4, 16)}),
        (TypeError, "Mask.from_dense", {"mask": torch.ones(8, 8, dtype=torch.bool)}),
        (ValueError, "mask is for 8 queries and 9 keys, but .* k has 8", {"mask": sw.masks.causal(8, 9)}),
        (ValueError, "mask has batch size 3", {"mask": sw.masks.prefix(8, [1, 2, 3])}),
        (ValueError, "mask has 2 heads", {"mask": sw.masks.eviction(torch.full((1, 2, 8), 8))}),
        (ValueError, "mask is on meta", {"mask": sw.masks.causal(8).to("meta")}),
        (ValueError, r"sinks has shape \[3\]", {"sinks": torch.zeros(3)}),
        (ValueError, "scale is nan", {"scale": float("nan")}),
        (TypeError, "scale must be a Python number", {"scale": torch.tensor(1.0)}),
        (ValueError, "softcap is 0", {"softcap": 0.0}),
        (ValueError, "dropout is 1", {"dropout": 1.0}),
        (TypeError, "seed must be an int", {"seed": 1.5}),
        (TypeError, "out_dtype is torch.float16", {"out_dtype": torch.float16}),
        (ValueError, "backend is 'flash'", {"backend": "flash"}),
        (ValueError, "backend='hopper' cannot serve this call: .+", {"backend": "hopper"}),
    ],
)
def test_bad_input_names_its_cause(error, message, changes):
    with pytest.raises(error, match=message):
        sw.attention(**{"q": X, "k": X, "v": X} | changes)


@over(TORCH, HOPPER)
def test_the_default_back_end(setup, untraced):
    backend = load(setup.backend)
    with mock.patch.object(backend, "forward", wraps=backend.forward) as forward:
        sw.attention(*setup.inputs(9))
    assert forward.call_count == 1


@over(HOPPER)
def test_torchs_deterministic_flag_is_honoured(setup, untraced):
    backend = load(setup.backend)
    torch.use_deterministic_algorithms(True)
    try:
        with mock.patch.object(backend, "forward", wraps=backend.forward) as forward:
            sw.attention(*setup.inputs(9), backend=setup.backend)
    finally:
        torch.use_deterministic_algorithms(False)
    assert forward.call_args.args[0].options.deterministic


def test_the_torch_back_end_skips_dead_tiles():
    mask = sw.masks.documents([256] * 4) & sw.masks.padding(torch.arange(1024) < 896)
    with mock.patch.object(RowTile, "scores", autospec=True, side_effect=RowTile.scores) as scores:
        sw.attention(*TORCH.inputs(1024), mask, backend="torch")
    assert [call.args[1].shape[1] for call in scores.call_args_list] == [128, 256] * 3 + [128]


def test_dropout_has_its_rate_and_no_correlation_along_any_axis():
    kept = torch.stack([dropout_factors(seed, 0.25, 2, 2, 300, 300) > 0 for seed in (0, 1, 1 + 2**32)]).double()
    centred = (kept - 0.75) / (0.75 * 0.25) ** 0.5
    five_sigma = 5 / (kept.numel() / 2) ** 0.5
    assert centred.mean().abs() < five_sigma
    for other in (*(centred.roll(1, axis) for axis in range(5)), centred.mT.triu(1)):
        assert (centred * other).mean().abs() < five_sigma


def test_a_seed_may_be_a_tensor():
    inputs = TORCH.inputs(20)
    by_int, by_tensor, other = (sw.attention(*inputs, dropout=0.5, seed=seed) for seed in (7, torch.tensor([7]), 8))
    assert torch.equal(by_int, sw.attention(*inputs, dropout=0.5, seed=np.int64(7)))
    assert torch.equal(by_int, by_tensor) and not torch.equal(by_int, other)


def test_works_without_triton():
    program = """
import sys
sys.modules["triton"] = None
import torch, spanwise as sw
assert not torch.cuda.is_initialized()
x = torch.ones(1, 5, 1, 4, requires_grad=True)
sw.attention(x, x, x, sw.masks.documents([2, 3])).sum().backward()
print(round(x.grad.sum().item()))
try:
    sw.attention(x, x, x, backend="triton")
except ValueError as error:
    print(error)
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert output.startswith("20\nbackend='triton' cannot serve this call: Triton cannot be imported")
