"""A program written for any release still runs: its names, parameters, ops, flags and back ends are all here."""

import json
from pathlib import Path

import pytest

pytest.importorskip("griffe")

from tests.released.interface import breaks, describe

FOLDER = Path(__file__).parent
FIRST = (FOLDER / "0.1.0/interface.json").read_text(encoding="utf-8")


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/interface.json")), ids=lambda path: path.parent.name)
def test_nothing_that_was_released_is_broken(path):
    pytest.importorskip("transformers")
    found = breaks(json.loads(path.read_text(encoding="utf-8")), describe())
    assert not found, "\n".join(found)


def breaks_of_edit(old, new):
    assert old in FIRST
    return breaks(json.loads(FIRST), json.loads(FIRST.replace(old, new)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def merge(", "def combine(", "spanwise.merge: Public object was removed"),
        ("def to_dense(", "def dense(", "spanwise.Mask.to_dense: Public object was removed"),
        ("def __and__(", "def both(", "spanwise.Mask.__and__: Public object was removed"),
        ('"spanwise.compat.sdpa"', '"spanwise.compat.torch"', "scaled_dot_product_attention: Public object was"),
        ("softcap=None", "cap=None", "spanwise.attention(softcap): Parameter was removed"),
        ("v_dim=512", "v_dim=576", "spanwise.mla_decode(v_dim): Parameter default was changed"),
        ("def attention(q, k, v", "def attention(q, v, k", "spanwise.attention(k): Positional parameter was moved"),
        ("def hadamard(x, ", "def hadamard(x, order, ", "spanwise.hadamard(order): Parameter was added as required"),
        ("spanwise::plan(", "spanwise::tile_plan(", "spanwise::plan: the op was removed"),
        ("spanwise::attention(", "spanwise::attention(Tensor? bias, ", "spanwise::attention: the schema changed"),
        (") -> ()", ", bool flag) -> ()", "spanwise::mla_append: the schema changed"),
        ("--dry-run", "--plan", "spanwise precompile --dry-run: removed"),
        ('"hopper"', '"sm90"', "hopper: removed from the back ends"),
    ],
)
def test_a_known_break_is_found(old, new, message):
    assert message in "\n".join(breaks_of_edit(old, new))


@pytest.mark.parametrize(
    ("old", "new"), [("softcap=None", "softcap=None, bias=None"), (") -> ()", ", bool flag=False) -> ()")]
)
def test_a_new_option_with_a_default_is_no_break(old, new):
    assert breaks_of_edit(old, new) == []
