"""torchtitan's decoders on Spanwise, with packed documents and context parallelism."""

from spanwise._runtime.versions import version_numbers

try:
    from torchtitan import __version__

    # A checkout that is not installed says 0.0.0.
    if (0, 0) < version_numbers(__version__) < (0, 4):
        raise ImportError(f"{__version__} is installed")
except ImportError as error:
    raise ImportError(
        f"spanwise.integrations.torchtitan needs torchtitan 0.4 ({error}); pip install 'torchtitan==0.4.*'"
    ) from error

from spanwise.integrations.torchtitan._replace import replace_attention

__all__ = ["replace_attention"]
