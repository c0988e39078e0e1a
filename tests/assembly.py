"""Finds in a kernel's PTX and SASS the faults that would otherwise show only on a GPU."""

import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import triton
from triton.backends.nvidia.compiler import get_ptxas


def assemble(ptx):
    """(the cubin for sm_90, ptxas's log)."""
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        command = [get_ptxas(90).path, "-v", "--gpu-name", "sm_90a", source, "-o", cubin]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return cubin.read_bytes(), log


def disassemble(cubin):
    """Triton's own listing ends after 4,096 instructions."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        # nvdisasm warns of the ELF format of every cubin.
        result = subprocess.run(
            [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], capture_output=True, text=True
        )
    assert result.returncode == 0, result.stderr
    return result.stdout


def mixes_swizzles(ptx):
    """Whether one address is the base of wgmma descriptors that differ in their high words: see `_blocks.py`."""
    high_words = defaultdict(set)
    for descriptor, base, constant in re.findall(r"(?:or.b64|add.s64)\s+(%rd\d+), (%rd\d+), (-?\d+);", ptx):
        if re.search(rf"wgmma.mma_async.*{descriptor}\b", ptx):
            high_words[base].add(int(constant) >> 32)
    return any(len(words) > 1 for words in high_words.values())


def serialises(sass):
    """Short of registers, ptxas waits after every product, and says so only in its log."""
    return sass.count("WARPGROUP.DEPBAR") >= len(re.findall("[HQ]GMMA", sass)) > 0


def count_in_main_loops(sass, opcodes):
    """The count of those that match in each main loop: one that holds a product, and no other loop that does."""
    code = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)}
    exits, products, matches = (
        [address for address, text in code.items() if re.search(rf"\b({name})\b", text)]
        for name in ("EXIT", "HMMA|[HQ]GMMA", opcodes)
    )

    def count(addresses, start, end):
        return sum(start <= address <= end for address in addresses)

    # A loop ends at the last branch back to its start.
    ends = {}
    for address, text in code.items():
        branch = re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)
        # ptxas puts a barrier's retries after the kernel's exit, and their way back is no loop.
        if branch and (start := int(branch[1], 16)) <= address and not count(exits, start, address):
            ends[start] = address
    loops = [loop for loop in sorted(ends.items()) if count(products, *loop)]
    innermost = [(start, end) for start, end in loops if not any(start < a and b <= end for a, b in loops)]
    return [count(matches, *loop) for loop in innermost]


def awaits_first(ttgir):
    """Whether it waits for the kernel ahead of it before it touches global memory or starts warps that do."""
    before, wait, _ = ttgir.partition("griddepcontrol.wait")
    accesses = r"\btt\.(load|store|atomic|descriptor|call)|async_(tma|copy)|ttg\.warp_specialize|\.global"
    return bool(wait) and not re.search(accesses, before)
