"""vLLM's back ends `SPANWISE` and `SPANWISE_MLA`. vLLM finds this module by its entry point, and imports no more of it
until a user names one."""

from spanwise._runtime.versions import version_numbers

_BACKENDS = {"SPANWISE": "_gqa.Backend", "SPANWISE_MLA": "_mla.Backend"}


def register() -> None:
    """It runs in every process of every vLLM that has Spanwise beside it, and perhaps more than once."""
    import vllm

    if version_numbers(vllm.__version__) < (0, 33):
        return
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    for name, path in _BACKENDS.items():
        if name not in AttentionBackendEnum.__members__:
            register_backend(name, f"{__name__}.{path}")
