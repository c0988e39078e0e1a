"""Plain PyTorch in place of those of vLLM's compiled operators that the tests reach."""

from unittest import mock

import torch


def append_latents(latent, rotated, cache, slots, *, scale, **options):
    """Padding goes to page 0, which no request owns: filtering it out would synchronise, and break a capture."""
    rows, slots, page_size = torch.cat((latent, rotated), 1), slots.clamp(min=0), cache.shape[1]
    if cache.dtype == torch.uint8:
        rows = (rows.float() / scale).to(torch.float8_e4m3fn).view(torch.uint8)
    cache[slots // page_size, slots % page_size] = rows


def _slots(boundaries, positions, table, out, page_size):
    owners = torch.arange(len(boundaries) - 1).repeat_interleave(boundaries.diff())
    places = positions[: len(owners)]
    out[: len(owners)] = table[owners, places // page_size] * page_size + places % page_size


def _experts(out, x, up, down, up_bias, down_bias, weights, chosen, *options):
    """gpt-oss's."""
    gate, linear = (torch.einsum("tkoi,ti->tko", up[chosen], x) + up_bias[chosen]).unflatten(2, (-1, 2)).unbind(3)
    hidden = (linear.clamp(-7, 7) + 1) * gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid()
    out[:] = ((torch.einsum("tkoi,tki->tko", down[chosen], hidden) + down_bias[chosen]) * weights[..., None]).sum(1)


def _verify(out, ends, drafts, best, bonus, *options):
    """A request keeps the model's own tokens, up to the first that its draft missed."""
    drafts, best = (x.tensor_split(ends[:-1]) for x in (drafts, best))
    for row, draft, own, last in zip(out, drafts, best, bonus.view(-1, 1), strict=True):
        kept = int((draft == own).cumprod(0).sum()) + 1
        row[:kept] = torch.cat((own, last))[:kept]


def define_for_the_cpu_engine():
    verify = "(Tensor(a!) a, Tensor b, Tensor c, Tensor d, Tensor e, Tensor? f, int g) -> ()"
    for name, schema, function in (
        ("init_cpu_memory_env", "(int[] nodes) -> ()", lambda nodes: None),
        ("compute_slot_mapping_kernel_impl", "(Tensor a, Tensor b, Tensor c, Tensor(a!) d, int e) -> ()", _slots),
        ("greedy_argmax", "(Tensor logits) -> Tensor", lambda logits: logits.argmax(-1)),
        ("rejection_greedy_sample_kernel_impl", verify, _verify),
    ):
        torch.library.define(f"_C::{name}", schema)
        torch.library.impl(f"_C::{name}", "default", function)
    mock.patch("vllm._custom_ops.concat_and_cache_mla", append_latents).start()
    moe = "vllm.model_executor.layers.fused_moe.experts.cpu_moe"
    mock.patch.multiple(moe, cpu_fused_moe=_experts, cpu_prepack_moe_weight=lambda weight, isa: weight.clone()).start()
