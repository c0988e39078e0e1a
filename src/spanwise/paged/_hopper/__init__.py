"""The `hopper` back end: Gluon kernels for sm_90. `_passes` is its entry."""

from spanwise.platform._choice import Needs, wgmma_refusal
from spanwise.platform._target import Target


def refusal(target: Target, needs: Needs) -> str | None:
    if reason := wgmma_refusal(target, needs):
        return reason
    unit = 16 if "fp8" in needs.features else 8
    if needs.dim % unit or needs.v_dim % unit or max(needs.dim, needs.v_dim) > 256:
        return f"it takes head dims that are multiples of {unit}, up to 256, not {needs.dim} with {needs.v_dim} for v"
    if "unaligned cache" in needs.features:
        return "it needs each head of each token of a cache in one piece, at a multiple of 16 bytes"
    return None
