"""Long-context attention for PyTorch, with any span mask given as data.

The public names are those in `__all__` here and in `spanwise.masks`. Whatever starts with an underscore may change.
"""

from spanwise import masks
from spanwise.attention._api import attention
from spanwise.attention._merge import merge
from spanwise.masks._mask import Mask

__version__ = "0.1.0"
__all__ = ["Mask", "attention", "masks", "merge"]
