"""Builds an environment in which vLLM's engine runs on a CPU: `python tests/integrations/vllm_environment.py FOLDER`.

Its makers publish no CPU wheel on PyPI. The Python files of their CUDA wheel do, without its GPU libraries.
"""

import importlib.metadata
import re
import subprocess
import sys
import venv
from pathlib import Path

WITHOUT_THEIR_NEEDS = ["vllm==0.33.0", "xgrammar==0.2.8", "compressed-tensors==0.17.0"]
OTHERS = ["torch==2.13.0", "transformers==5.17.0", "loguru", "mistral_common", "pytest", "hypothesis"]
LEFT_OUT = re.compile(
    "torch|opencv|mistral|xgrammar|compressed|PyNv|flashinfer|tilelang|nvidia|nvtx|fastsafe|instant|quack|tokenspeed|humming"
)
VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Without this, vLLM finds its own address by aiming at a public one.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
"""To be set before vLLM is imported."""


def build(folder):
    venv.create(folder, clear=True, with_pip=True)
    install = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    subprocess.run([*install, "--no-deps", *WITHOUT_THEIR_NEEDS], check=True)
    (vllm,) = importlib.metadata.distributions(name="vllm", path=list(map(str, folder.glob("lib/*/site-packages"))))
    needs = [need for need in vllm.requires if "extra ==" not in need and not LEFT_OUT.match(need)]
    subprocess.run([*install, *needs, *OTHERS, "--editable", Path(__file__).parents[2]], check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]).absolute())
