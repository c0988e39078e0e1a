"""The benchmark of a GLM-5 layer, at a small size. Speed itself is never tested."""

from unittest import mock

import pytest
import torch

from benchmarks import sparse_layer
from tests.integrations.sparse_models import LATENT, needs_a_new_release, plugin, ties_to_the_lower_key

pytestmark = needs_a_new_release
OWN = ("num_hidden_layers", "vocab_size", "intermediate_size")
SMALL = {"device": torch.device("cpu"), "shape": {name: x for name, x in LATENT.items() if name not in OWN}}


@pytest.mark.slow
def test_only_results_that_agree_are_timed():
    cases = (lambda: sparse_layer.against_transformers(1, 40, **SMALL), lambda: sparse_layer.packed(90, 3, 1, **SMALL))
    with ties_to_the_lower_key():
        rival, packed = (case()["figures"] for case in cases)
        assert rival["spanwise / best"] == min(rival["sdpa, ms"], rival["eager, ms"]) / rival["spanwise, ms"]
        assert packed["with the indexer's loss, ms"] > 0
        for case in cases:
            with (
                mock.patch.object(plugin._sparse._indexing, "select_keys", lambda q, *_, **__: q[..., 0].int() * 0),
                pytest.raises(AssertionError, match="spanwise and sdpa differ"),
            ):
                case()
