"""What each release stored still means the same. `record.py` wrote the samples, with that release's code."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import spanwise as sw
from spanwise.testing._reference import dense_attention

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def load(path):
    with np.load(path) as arrays:
        return {name: torch.from_numpy(x) for name, x in arrays.items()}


def test_an_fp8_cache_is_written_and_read_as_it_was(release):
    sample = load(release / "fp8_cache.npz")
    assert torch.equal(sw.quantize_mla_cache(sample["kv"]), sample["raw"])
    assert torch.equal(sw.dequantize_mla_cache(sample["raw"], dtype=torch.float32), sample["read"])


def test_rotated_rows_are_made_and_undone_as_they_were(release):
    for width, rows in load(release / "hadamard.npz").items():
        x, rotated = rows.float()
        assert torch.equal(sw.hadamard(x, 1), rotated), width


def test_a_pickled_mask_hides_what_it_did(release):
    masks, dense = pickle.loads((release / "masks.pickle").read_bytes()), load(release / "dense_masks.npz")
    assert masks.keys() == dense.keys()
    for name, mask in masks.items():
        assert torch.equal(mask.to_dense(), dense[name]), name
        batch, heads, q_len, k_len = dense[name].shape
        q, k, v = (torch.randn(batch, length, heads, 8, dtype=torch.float64) for length in (q_len, k_len, k_len))
        torch.testing.assert_close(sw.attention(q, k, v, mask), dense_attention(q, k, v, dense[name])[0])
