"""What both of vLLM's back ends declare, and what they refuse."""

from typing import Any, ClassVar

import torch
from vllm.platforms import current_platform


class Support:
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "bfloat16", "float16", "fp8", "fp8_e4m3"]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


def check_layer(name: str, kv_cache_dtype: str, **features: Any) -> None:
    """vLLM has no flag for these `features`, and so leaves it to the layer to refuse them."""
    used = [feature for feature, value in features.items() if value]
    if kv_cache_dtype.startswith("fp8") and current_platform.fp8_dtype() != torch.float8_e4m3fn:
        used.append(f"a cache in {current_platform.fp8_dtype()}")
    if used:
        raise NotImplementedError(f"{name} does not support {' or '.join(used)}; choose another attention_backend")
