"""FlashInfer's codes for what follows an all-reduce, and the steps that each stands for."""

from typing import Any, Literal, NamedTuple


class AllReduceFusionPattern:
    """The values of `allreduce_fusion`'s `pattern`. Those with FP4 or MoE raise there."""

    kAllReduce: int = 0
    kARResidualRMSNorm: int = 1
    kARResidualRMSNormFP8Quant: int = 2
    kARResidualRMSNormFP4Quant: int = 3
    kARResidualRMSNormOutFP8Quant: int = 4
    kARResidualRMSNormOutFP4Quant: int = 5
    kMoEReductionARResidualRMSNorm: int = 6
    kMoEFinalizeARResidualRMSNorm: int = 7
    kARResidualRMSNormPerTokenGroupFP8PackedQuant: int = 8
    kARResidualRMSNormOutPerTokenGroupFP8PackedQuant: int = 9
    kARResidualRMSNormDynamicFP8Quant: int = 10
    kARResidualRMSNormOutDynamicFP8Quant: int = 11
    kMoEFinalizeARResidualRMSNormFP8Quant: int = 12
    kARResidualRMSNormMXFP8Quant: int = 13
    kARResidualRMSNormOutMXFP8Quant: int = 14


class Steps(NamedTuple):
    has_norm: bool
    scaling: Literal["fixed", "token", "packed", "mx"] | None = None
    """How FP8 values get their scales, if there are any."""
    writes_norm: bool = False


_Pattern = AllReduceFusionPattern
_STEPS = {
    _Pattern.kAllReduce: Steps(has_norm=False),
    _Pattern.kARResidualRMSNorm: Steps(True, writes_norm=True),
    _Pattern.kARResidualRMSNormFP8Quant: Steps(True, "fixed"),
    _Pattern.kARResidualRMSNormOutFP8Quant: Steps(True, "fixed", writes_norm=True),
    _Pattern.kARResidualRMSNormPerTokenGroupFP8PackedQuant: Steps(True, "packed"),
    _Pattern.kARResidualRMSNormOutPerTokenGroupFP8PackedQuant: Steps(True, "packed", writes_norm=True),
    _Pattern.kARResidualRMSNormDynamicFP8Quant: Steps(True, "token"),
    _Pattern.kARResidualRMSNormOutDynamicFP8Quant: Steps(True, "token", writes_norm=True),
    _Pattern.kARResidualRMSNormMXFP8Quant: Steps(True, "mx"),
    _Pattern.kARResidualRMSNormOutMXFP8Quant: Steps(True, "mx", writes_norm=True),
}


def steps_of(pattern: Any) -> Steps:
    if pattern in _STEPS:
        return _STEPS[pattern]
    for name, code in vars(_Pattern).items():
        if name.startswith("k") and code == pattern:
            raise NotImplementedError(
                f"pattern is {name} ({code}), and Spanwise has neither FP4 nor MoE. "
                "Use kARResidualRMSNorm, and do that step in a call of its own"
            )
    raise ValueError(f"pattern is {pattern!r}, and must be one of AllReduceFusionPattern's")
