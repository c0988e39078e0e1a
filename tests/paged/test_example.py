"""`examples/paged_decode.py` on small random models. Its run on a real one is with the other pretrained tests."""

import runpy
from pathlib import Path
from unittest import mock

import pytest

import spanwise as sw
from tests.integrations.tiny_models import MAIN, tokens, twins

EXAMPLE = str(Path(__file__).parents[2] / "examples/paged_decode.py")


def compare(kind, device="cpu"):
    prefix = tokens(19).tolist()
    prompts = [prefix + tokens(length).tolist() for length in (3, 30, 0)]
    return runpy.run_path(EXAMPLE)["compare"](twins(kind, device)[0], prompts)


@pytest.mark.slow_except("llama")
@pytest.mark.parametrize(
    ("kind", "device"), [*((kind, "cpu") for kind in MAIN), pytest.param("llama", "cuda", marks=pytest.mark.gpu)]
)
def test_tokens_equal_transformers_from_shared_pages_and_mixed_batches(kind, device):
    with mock.patch.object(sw, "paged_attention", wraps=sw.paged_attention) as spy:
        compare(kind, device)
    batches = [(call.args[3], call.kwargs["cu_seqlens_q"].diff()) for call in spy.call_args_list]
    assert any(counts.min() == 1 < counts.max() for _, counts in batches)
    assert all((table[:, :2] == table[0, :2]).all() for table, _ in batches)


def test_other_tokens_stop_it_with_an_error():
    with (
        mock.patch.object(sw, "paged_attention", lambda q, *args, **options: (q, None)),
        pytest.raises(SystemExit, match="the tokens differ"),
    ):
        compare("llama")
