"""Importing this first lets torchtitan 0.4, which is made for torch 2.15 and a GPU, run on torch 2.13 and a CPU.

Nothing here changes Spanwise, or how a batch is packed, masked or sharded.
"""

# ruff: noqa: E402

import types

import torch
import torch.distributed.fsdp
import torch.distributed.pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention import flex_attention

# Names of torch 2.15: two for Dist-MoE, the text of an error, and a keyword that no model here sets.
torch.distributed.pipelining.analyze_pipeline_activation_liveness = None
torch.distributed.pipelining.PipelineStageInfo = None
torch._C._set_storage_data_ptr_access_error_msg = lambda storage, message: None
_policy = torch.distributed.fsdp.MixedPrecisionPolicy
torch.distributed.fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn=None, **options: _policy(**options)

from torchtitan.tools import utils

# torchtitan takes a machine with no accelerator for a CUDA one, and asks it about its memory.
utils.device_type = "cpu"
utils.device_module = types.SimpleNamespace(
    **dict.fromkeys(("set_device", "empty_cache", "reset_peak_memory_stats"), lambda *_: None),
    current_device=lambda: 0,
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: types.SimpleNamespace(total_memory=1),
    memory_stats=lambda device: {},
)
utils.get_local_device = lambda: torch.device("cpu")

from torchtitan.distributed import fsdp
from torchtitan.models.common.attention import attention


def _flat_mesh(context, **unused):
    """This FSDP cannot read SPMD types, so it gets the ranks of data and context parallelism as one axis.

    It then takes a tensor-parallel shard for a whole weight: such a run compares only with another on the same mesh.
    """
    group = context.get_optional_mesh("loss", include_singleton_axes=True).get_group()
    return DeviceMesh.from_group(group, "cpu", mesh_dim_names=("dp_shard",)), None


def _sum_gradients(model):
    """As torchtitan does, but without PREMUL_SUM, which gloo lacks."""
    for module in model.modules():
        if isinstance(module, torch.distributed.fsdp.FSDPModule):
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)


fsdp.resolve_fsdp_mesh, fsdp.disable_fsdp_gradient_division = _flat_mesh, _sum_gradients

# The reference is torchtitan's FlexAttention, whose backward runs on a CPU only if it is not compiled.
flex_attention._validate_device = lambda *tensors: None
flex_attention._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG = True
attention.FlexInnerAttention._compiled_flex_attn = flex_attention.flex_attention
attention._compiled_create_block_mask = flex_attention.create_block_mask
