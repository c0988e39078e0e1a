"""A `Mask` under `torch.load`, `torch.export`, `torch.compile` and whatever maps over pytrees."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining.microbatch import split_args_kwargs_into_chunks
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten
from torch.utils.checkpoint import checkpoint

import spanwise as sw
from tests.helpers import DEVICES

on_each_device = pytest.mark.parametrize("device", DEVICES)


def attend(x, mask, **options):
    return sw.attention(x, x, x, mask, **options)


def tokens(length, device="cpu"):
    return torch.randn(1, length, 2, 16, device=device)


def padded_documents(length, device="cpu"):
    mask = sw.masks.documents([length // 3, length - length // 3], causal=False, device=device)
    return mask & sw.masks.padding(torch.rand(length) < 0.8)


def through_a_file(value, save=torch.save, load=torch.load):
    file = io.BytesIO()
    save(value, file)
    file.seek(0)
    return load(file)


@on_each_device
def test_torch_load_takes_a_saved_mask(device):
    for mask in (sw.masks.global_window(200, 3, 9, device=device), padded_documents(200, device)):
        assert torch.equal(through_a_file({"mask": mask})["mask"]._plan.data, mask._plan.data)


@on_each_device
def test_torch_load_takes_a_file_of_the_first_release(device):
    mask = torch.load(Path(__file__).with_name("saved_by_0.1.0.pt"), map_location=device)["mask"]
    rows = [[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [0, 1, 1, 0, 0], [0, 0, 1, 1, 0], [0, 0, 0, 0, 0]]
    assert mask.device.type == device and mask.to_dense()[0, 0].int().tolist() == rows


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"keep": torch.ones(1, 1, 100, dtype=torch.bool)}, r"keep must be None or a bool tensor of shape \[1, 1, 300"),
        ({"keep": torch.ones(1, 1, 300)}, "keep must be None or a bool"),
        ({"q_len": 100}, "must be at most q_len"),
        ({"q_len": -1}, "q_len is -1"),
        ({"spans": torch.zeros(1, 1, 300, 1, 1).int()}, "spans has shape"),
        ({"spans": torch.zeros(1, 1, 300, 0, 2).int()}, "spans has shape"),
        ({"spans": torch.zeros(1, 1, 300, 2).int()}, "spans has shape"),
        ({"spans": torch.tensor([[[[[0, 9], [5, 20]]]]])}, "cannot overlap"),
    ],
)
def test_a_damaged_file_is_refused(change, cause, monkeypatch):
    mask = padded_documents(300)
    state = mask.__getstate__() | change
    monkeypatch.setattr(sw.Mask, "__getstate__", lambda self: state)
    with pytest.raises(ValueError, match=f"a stored mask.*{cause}"):
        through_a_file(mask)


def test_the_legacy_format_is_refused_not_read_as_an_empty_mask():
    with pytest.raises(ValueError, match="legacy format"):
        through_a_file(sw.masks.causal(5), lambda *both: torch.save(*both, _use_new_zipfile_serialization=False))


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, other):
        return self.function(x, other)


@on_each_device
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_other_masks_of_other_lengths(device, strict):
    def inputs(length):
        return tokens(length, device), padded_documents(length, device)

    module = Call(lambda x, mask: attend(x, mask & sw.masks.window(x.shape[1], 9, 9, device=device), causal=True))
    examples = torch.export.AdditionalInputs()
    for length in (300, 500):
        examples.add(inputs(length))
    program = torch.export.export(module, inputs(300), dynamic_shapes=examples, strict=strict)
    loaded = through_a_file(program, torch.export.save, torch.export.load).module()
    for length in (5, 128, 700):
        both = inputs(length)
        assert torch.equal(loaded(*both), module(*both))


def test_an_exported_program_refuses_a_mask_that_it_would_misread():
    x, mask = tokens(200), sw.masks.documents([150, 50])
    program = torch.export.export(Call(lambda x, mask: attend(x, mask, causal=True)), (x, mask)).module()
    assert torch.equal(program(x, sw.masks.window(200, 7)), attend(x, sw.masks.window(200, 7)))
    for other in (padded_documents(200), sw.masks.global_window(200, 1, 1)):
        with pytest.raises(ValueError, match="tree spec"):
            program(x, other)
    with pytest.raises((AssertionError, RuntimeError), match="200"):
        program(x, sw.masks.causal(199))


@on_each_device
def test_masks_are_built_and_combined_at_a_dynamic_length(device):
    def step(x, positions):
        near = sw.masks.window(x.shape[1], 3, device=device) | sw.masks.documents(position_ids=positions, window=20)
        mask = near & sw.masks.global_window(x.shape[1], 2, 30, device=device) & sw.masks.padding(positions < 40)
        return attend(x, mask), mask.depth()

    def inputs(length):
        return tokens(length, device), torch.arange(length, device=device)[None] % 50

    axis = {1: torch.export.Dim("tokens", max=2**24)}
    program = torch.export.export(Call(step), inputs(300), dynamic_shapes=(axis, axis)).module()
    for length in (5, 128, 129, 700):
        both = inputs(length)
        assert all(map(torch.equal, program(*both), step(*both)))


def test_a_mask_that_a_module_holds_is_unharmed_by_its_export():
    x, module = tokens(40), Call(lambda x, _: attend(x, module.mask))
    module.mask = mask = padded_documents(40)
    assert torch.equal(torch.export.export(module, (x, None)).module()(x, None), module(x, None))
    assert module.mask is mask and [type(leaf) for leaf in tree_flatten(mask)[0]] == [torch.Tensor] * 2


@on_each_device
def test_documents_are_found_from_ids_inside_a_transform(device):
    ids = torch.tensor([0, 1, 0], device=device)
    seen = torch.func.grad(lambda x, ids: (x * sw.masks.documents(ids=ids).depth()).sum())(ids.float(), ids)
    assert seen.tolist() == [0, 0, 1]


def test_builders_compile_whole():
    def build(cuts, lengths):
        return [
            sw.masks.documents(cu_seqlens=cuts, cu_seqlens_k=2 * cuts, length=5, k_len=10, window=1),
            sw.masks.documents(position_ids=cuts, window=(1, 1), causal=False),
            sw.masks.documents(lengths, length=5, window=1),
            sw.masks.documents([[2, 3], [1]], length=5),
            sw.masks.shared_prompt([(2, [1, 2])], window=1),
            sw.masks.bidirectional_spans(5, []) & sw.masks.eviction(range(5)),
        ]

    arguments = (torch.tensor([0, 1, 5]), np.array([2, 3]))
    compiled = torch.compile(build, fullgraph=True, backend="aot_eager")
    for got, expected in zip(compiled(*arguments), build(*arguments), strict=True):
        assert torch.equal(got.to_dense(), expected.to_dense())


@on_each_device
def test_a_map_copies_or_moves_a_mask(device):
    mask = padded_documents(200)
    assert tree_map(lambda leaf: leaf, {"mask": mask})["mask"] is mask
    moved = tree_map(lambda leaf: leaf.to(device, copy=True), mask)
    assert moved is not mask and moved.device.type == device and torch.equal(moved.to_dense().cpu(), mask.to_dense())


@pytest.mark.parametrize(
    "change", [torch.Tensor.float, lambda x: x[..., :9], lambda x: x[:1], lambda x: x[1:2], lambda x: torch.cat((x, x))]
)
def test_a_map_that_casts_or_cuts_a_batch_leaves_its_mask_alone(change):
    mask = sw.masks.documents([4, 16])
    assert torch.equal(tree_map(change, {"mask": mask})["mask"].to_dense(), mask.to_dense())


def test_a_mask_that_a_map_spoiled_can_be_printed_but_not_used():
    mask = sw.masks.causal(20)
    spoiled = tree_map(lambda leaf: leaf.ndim, mask)
    assert str(spoiled).startswith("Mask([") and tree_flatten(spoiled)[1] == tree_flatten(mask)[1]
    with pytest.raises(ValueError, match="cast, cut or replaced"):
        attend(tokens(20), spoiled)


def test_each_microbatch_of_a_pipeline_gets_the_whole_mask():
    mask = sw.masks.causal(20)
    args, kwargs = split_args_kwargs_into_chunks((torch.zeros(4, 20),), {"mask": mask}, 2)
    assert [x.shape[0] for (x,) in args] == [2, 2] and all(each["mask"] is mask for each in kwargs)


def test_a_bound_mask_stays_bound_through_a_map():
    x, mask = tokens(40), sw.masks.documents([30, 10])
    placement, expected = sw.place(mask, None), attend(x, mask)

    def copied_and_attended(x, mask):
        return attend(x, tree_map(torch.clone, mask), placement=placement)

    for call in (copied_and_attended, torch.compile(copied_and_attended, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(call(x, mask), expected)

    seen = []
    torch.func.grad(lambda x, mask: seen.append(mask) or x.sum())(x, mask)
    torch.vmap(lambda x, mask: seen.append(mask) or x, in_dims=(0, None))(x, mask)
    assert [each._handle is mask._handle for each in seen] == [True, True]


def test_other_contents_never_pass_for_a_bound_mask():
    x, mask, other = tokens(40), sw.masks.documents([30, 10]), sw.masks.causal(40)
    placement = sw.place(mask, None)
    assert tree_unflatten(tree_flatten(other)[0], tree_flatten(mask)[1]) is other
    tree_map(torch.Tensor.copy_, mask, other)
    with pytest.raises(ValueError, match="overwritten since"):
        attend(x, mask, placement=placement)
    placement.bind(mask)
    torch.testing.assert_close(attend(x, mask, placement=placement), attend(x, other))


class Layer(torch.nn.Linear):
    def forward(self, x, mask, placement, seen):
        seen(mask)
        return attend(super().forward(x), mask, placement=placement)


def _under_fsdp(rank):
    torch.manual_seed(0)
    x, mask, layers = tokens(40), sw.masks.documents([30, 10]), [Layer(16, 16) for _ in range(2)]
    expected = layers[1](layers[0](x, mask, None, id), mask, None, id)
    placement, mesh, seen = sw.place(mask, dist.group.WORLD), init_device_mesh("cpu", (2,)), []
    out = placement.shard(x).requires_grad_()
    for layer, reentrant in zip(layers, (False, True), strict=True):
        out = checkpoint(fully_shard(layer, mesh=mesh), out, mask, placement, seen.append, use_reentrant=reentrant)
    torch.testing.assert_close(placement.unshard(out), expected)
    out.sum().backward()
    assert [each is mask for each in seen] == [True] * 4


@pytest.mark.slow
def test_fsdp_and_checkpointing_hand_each_layer_the_same_mask(rank_pool):
    rank_pool.run(_under_fsdp, 2)
