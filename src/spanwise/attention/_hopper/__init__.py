"""The `hopper` back end: Gluon kernels for sm_90. `_passes` is its entry."""

from spanwise.platform._choice import Needs, wgmma_refusal
from spanwise.platform._target import Target


def refusal(target: Target, needs: Needs) -> str | None:
    if reason := wgmma_refusal(target, needs):
        return reason
    if needs.dim % 8 or needs.v_dim % 8 or max(needs.dim, needs.v_dim) > 256:
        return f"it takes head dims that are multiples of 8, up to 256, not {needs.dim} with {needs.v_dim} for v"
    return None
