"""The Hadamard transform, as its time over that of a copy of its input."""

import functools

import torch

import spanwise as sw
from benchmarks.cases import GPU, Case, Row, check_close
from benchmarks.timing import captured, race

BACKEND, ELEMENTS = "triton", 2**27
WIDTHS = (128, 1024, 2048, 4096, 8192, 14336, 16384, 28672, 32768)
OTHER_WIDTHS = (2880, 5120, 11008, 18944, 29568, 65536)


def _against_a_copy(dtype: torch.dtype, width: int, rounds: int, **quantizing: bool) -> Row:
    x = torch.randn(ELEMENTS // width, width, dtype=dtype, device=GPU)
    copy, call = (
        torch.empty_like(x),
        functools.partial(sw.hadamard_quantize if quantizing else sw.hadamard, **quantizing),
    )
    got = call(x, backend=BACKEND)
    if quantizing:
        # FP8 rounds by up to 1/16, and the two back ends' bf16 results may differ by 1/128.
        values, scales = got
        got = values.float() * scales.repeat_interleave(128, 1)
        torch.testing.assert_close(got[-999:], sw.hadamard(x[-999:], backend="torch").float(), rtol=0.08, atol=1e-4)
    else:
        check_close(BACKEND, got[-999:], "torch", sw.hadamard(x[-999:], backend="torch"))
    calls = {
        BACKEND: lambda: call(x, backend=BACKEND),
        "copy": lambda: copy.copy_(x),
        "elementwise": lambda: torch.neg(x, out=copy),
    }
    steps = {name: captured(each, 4) for name, each in calls.items()}
    times = {name: 1000 * ms / 4 for name, (ms,) in race(steps, GPU, rounds, 20).items()}
    # In a graph a large `copy_` can be far slower than a kernel that moves the same bytes, so the faster one counts.
    times["copy"] = min(times["copy"], times.pop("elementwise"))
    figures = {f"{name}, µs": time for name, time in times.items()} | {"over a copy": times[BACKEND] / times["copy"]}
    return {"ms": {}, "figures": figures}


_BF16 = functools.partial(_against_a_copy, torch.bfloat16)
SUITES: dict[str, dict[str, Case]] = {
    "hadamard": {
        **{f"bf16, {width:,}": functools.partial(_BF16, width) for width in sorted(WIDTHS + OTHER_WIDTHS)},
        **{f"float32, {width:,}": functools.partial(_against_a_copy, torch.float32, width) for width in WIDTHS},
        "bf16 to FP8, 128": functools.partial(_BF16, 128, power_of_two=False),
        "bf16 to FP8, 128, power of two": functools.partial(_BF16, 128, power_of_two=True),
    }
}
