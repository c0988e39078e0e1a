"""Transformers' continuous batching, with a manager that admits Spanwise and gives it block tables."""

import copy
from typing import Any

from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager, ContinuousMixin
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from spanwise.platform._choice import Needs, refusal

NAME = "paged|spanwise" if "paged|sdpa" in ALL_ATTENTION_FUNCTIONS.valid_keys() else "spanwise"
"""Release 5.17 has a second name for each implementation, under which its models make no mask."""


class _Manager(ContinuousBatchingManager):
    def switch_to_cb_friendly_attn(self, *arguments: Any, **options: Any) -> None:
        """The stock manager refuses a name that it does not know, or swaps it for FlashAttention."""


def _never_waits(model: Any) -> bool:
    """Routing to experts may read the device, and so does a rotary embedding that follows the length."""
    rope_types = str([getattr(module, "rope_type", "") for module in model.modules()])
    has_experts = any(hasattr(module, "experts") for module in model.modules())
    is_static = getattr(model, "_can_compile_fullgraph", False)
    return is_static and not (has_experts or "dynamic" in rope_types or "longrope" in rope_types)


def _choose_graphs(batching: Any, model: Any) -> None:
    """Transformers takes any attention but FlashAttention to need a mask, and so leaves graphs and overlap off."""
    is_on_one_gpu = model.device.type == "cuda" and all(x.device == model.device for x in model.parameters())
    dim = max(getattr(module, "head_dim", None) or 0 for module in model.modules())
    # What the kernels refuse goes to the `torch` back end, which waits for the device.
    if not is_on_one_gpu or refusal("triton", Needs("paged", model.device, model.dtype, dim, dim)):
        return
    is_compiled = batching.default_compile_level or batching.varlen_compile_config or batching.decode_compile_config
    if batching.use_cuda_graph is None and not is_compiled and _never_waits(model):
        # A step with a prefill seldom repeats its shape. But with a sliding layer, decodes take that path too.
        batching.use_cuda_graph = (bool(getattr(model.config.get_text_config(), "sliding_window", None)), True)
    if batching.use_async_batching is None:
        batching.use_async_batching = any(batching.cuda_graph_booleans)


class _Engine(ContinuousMixin):
    """Stands in for the model in the mixin's own `generate_batch`."""

    def __init__(self, model: Any) -> None:
        self.model, self.generation_config = model, model.generation_config
        self.manager: _Manager | None = None

    def init_continuous_batching(
        self, generation_config: Any = None, continuous_batching_config: Any = None, workload_hints: Any = None
    ) -> ContinuousBatchingManager:
        generation = copy.deepcopy(generation_config or self.generation_config)
        if generation.eos_token_id is None:
            generation.eos_token_id = -1
        batching = copy.deepcopy(continuous_batching_config or ContinuousBatchingConfig())
        _choose_graphs(batching, self.model)
        # The manager gives tables to FlashAttention alone, and warns if another asks. So it is told afterwards.
        width, batching.max_blocks_per_request = batching.max_blocks_per_request, 0
        self.manager = _Manager(self.model, generation, batching, workload_hints)
        if width is None:
            page_size = getattr(batching, "page_size", None) or batching.block_size
            width = (workload_hints.max_prompt_length + workload_hints.max_generated_length) // page_size + 1
        self.manager.continuous_batching_config.max_blocks_per_request = width
        return self.manager


def generate_batch(
    model: PreTrainedModel,
    inputs: list[list[int]],
    generation_config: GenerationConfig | None = None,
    continuous_batching_config: ContinuousBatchingConfig | None = None,
    *,
    max_new_tokens: int | None = None,
    record_timestamps: bool = False,
    progress_bar: bool = False,
    warmup: bool = False,
) -> dict[str, Any]:
    """`model.generate_batch`, on `sw.paged_attention`. The model may have been loaded with any attention, and keeps it.

    `warmup` is off by default: Transformers' attends to the whole cache, which can take as long as the work itself.

    Returns:
        Transformers' `GenerationOutput` for each request. One that failed by itself has an `error`; an error that stops
        them all is raised.
    """
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        raise TypeError(f"model is a {type(model).__name__}, and must be one of Transformers' that can generate")
    engine, before = _Engine(model), model.config._attn_implementation
    options = {"record_timestamps": record_timestamps, "progress_bar": progress_bar, "warmup": warmup}
    model.set_attn_implementation(NAME)
    try:
        if model.config.get_text_config()._attn_implementation != NAME:
            raise ValueError(f"{type(model).__name__} does not use AttentionInterface, so Spanwise cannot serve it")
        results = engine.generate_batch(
            inputs, generation_config, continuous_batching_config, max_new_tokens=max_new_tokens, **options
        )
    finally:
        model.set_attn_implementation(before)
    # Transformers only logs it, and returns what it has.
    if engine.manager and (error := engine.manager.background_thread_status.fatal_error):
        raise error
    return results
