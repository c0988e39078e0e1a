"""Attention on a mock H100, with some of Triton's names hidden from Spanwise. It prints the launches and the warnings.

python -m tests.platform.hidden_triton_names NAME...
"""

import ctypes
import json
import sys
import tempfile
import warnings

import torch

import spanwise as sw
from spanwise._runtime import triton_private
from tests.platform.hidden_names import hide
from tests.runtime.mock_driver import install


def main(folder, *names):
    hide([place.replace(":", ".") for name in names for place in triton_private._PLACES[name]])
    (library, loaded), launched = install(folder), []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    def listen(config, handle, parameters):
        if loaded[handle].name == "forward_kernel":
            launched.append(loaded[handle].src.fn.__module__)

    ctypes.c_void_p.in_dll(library, "listener").value = ctypes.cast(listen, ctypes.c_void_p).value
    q = torch.zeros(1, 200, 1, 64, dtype=torch.bfloat16)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        # The third would be a trace.
        for _ in range(3):
            sw.attention(q, q, q, causal=True)
    print(json.dumps([launched, [str(each.message) for each in seen if "spanwise" in str(each.message)]]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder, *sys.argv[1:])
