"""The `hopper` back end: Gluon kernels for sm_90. `_passes` is its entry."""

from spanwise.mla._format import DIM, LATENT
from spanwise.platform._choice import Needs, wgmma_refusal
from spanwise.platform._target import Target


def refusal(target: Target, needs: Needs) -> str | None:
    if reason := wgmma_refusal(target, needs):
        return reason
    if needs.dim not in (DIM, LATENT) or needs.v_dim != LATENT:
        return f"it takes dim {DIM} or {LATENT} with v_dim {LATENT}, not {needs.dim} with {needs.v_dim}"
    if "unaligned cache" in needs.features:
        return "it needs each token of the cache in one piece, at a multiple of 16 bytes"
    return None
