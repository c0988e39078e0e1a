"""The instructions that compute each lane's result from that lane's operands."""

import operator

import numpy as np
import torch

TYPES = {"pred": np.bool_, "f32": np.float32, "f16": np.float16, "bf16": np.uint16}
TYPES |= {"f16x2": np.uint32, "bf16x2": np.uint32, "e4m3x2": np.uint16}
TYPES |= {
    f"{kind}{bits}": np.dtype(f"{'ui'[kind == 's']}{bits // 8}").type for kind in "bus" for bits in (8, 16, 32, 64)
}
_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
_NAN = np.uint32(0x7FFFFFFF).view(np.float32)


def widen(bits, kind):
    """The float32 values of 16-bit patterns. Each holds two of e4m3, so then the last axis doubles."""
    if kind == "e4m3":
        return _E4M3[np.ascontiguousarray(bits).view(np.uint8)]
    return (bits.astype(np.uint32) << 16).view(np.float32) if kind == "bf16" else bits.view(np.float16).astype("f4")


def _narrow(x, kind):
    if kind == "f16":
        return x.astype(np.float16).view(np.uint16).astype(np.uint32)
    bits = x.view(np.uint32)
    return np.where(x != x, 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def _flush(x):
    return x * (np.abs(x) >= np.finfo(np.float32).tiny)


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _extract(a, start, count):
    bits = 8 * a.itemsize
    return a << (bits - start - count).astype(a.dtype) >> (bits - count).astype(a.dtype)


def _permute(a, b, selector):
    choice = selector[:, None] >> np.arange(0, 16, 4, dtype=np.uint32) & 15
    picked = np.take_along_axis(np.stack((a, b), 1).view(np.int8), choice & 7, 1)
    return np.where(choice & 8, picked >> 7, picked).view(np.uint32)[:, 0]


_SIMPLE = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "cvta": np.positive,
    "div": _divide,
    "ex2": np.exp2,
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(np.float32),
    "lg2": np.log2,
    "mad": lambda a, b, c: a * b + c,
    "max": np.fmax,
    "min": np.fmin,
    "mul": np.multiply,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "popc": lambda a: np.unpackbits(a.copy().view(np.uint8)).reshape(32, -1).sum(1),
    "prmt": _permute,
    "rcp": np.reciprocal,
    "rem": np.fmod,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
_ORDERED = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
_ORDERED["ne"] = lambda a, b: (a < b) | (a > b)
_ORDERED["num"] = lambda a, b: ~(np.isnan(a) | np.isnan(b))
_OPPOSITE = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt"}


def _from_e4m3(pairs):
    return widen(pairs, "e4m3").astype(np.float16).view(np.uint32)


def _canonical(x):
    """A GPU's sums give every NaN the same bits, where the host's keep an operand's."""
    return np.where(x == x, x, _NAN)


def _convert(modifiers, to, source):
    if source == "e4m3x2":
        return _from_e4m3, to, ["b16"]
    if to in ("f16x2", "bf16x2"):
        return lambda high, low: _narrow(high, to[:-2]) << 16 | _narrow(low, to[:-2]), to, [source] * 2
    if (to, source) == ("bf16", "f16"):
        return lambda x: _narrow(widen(x, source), to), "b16", ["b16"]
    if to in ("f16", "bf16"):
        return lambda x: _narrow(x, to), "b16", [source]
    if source in ("f16", "bf16"):
        return lambda x: widen(x, source), to, ["b16"]
    if (source == "f32" or modifiers not in ([], ["rn"])) and not (modifiers == ["rzi"] and to in ("s32", "u32")):
        raise NotImplementedError
    return lambda x: x.astype(TYPES[to]), to, [source]


def meaning(opcode):
    """(function, the result's type, the operands' types)."""
    name, *modifiers, kind = opcode
    double = f"{kind[0]}{2 * 8 * np.dtype(TYPES[kind]).itemsize}"
    match name, modifiers:
        case "mov", []:
            return np.asarray, kind, [kind]
        case "selp", []:
            return lambda a, b, first: np.where(first, a, b), kind, [kind, kind, "pred"]
        case "setp", [test] if test in _OPPOSITE:
            return lambda a, b: ~_ORDERED[_OPPOSITE[test]](a, b), "pred", [kind] * 2
        case "setp", [test]:
            return _ORDERED[test], "pred", [kind] * 2
        case "cvt", [*rounding, to]:
            return _convert(rounding, to, kind)
        case "shl" | "shr", []:
            shift = np.left_shift if name == "shl" else np.right_shift
            return lambda a, by: shift(a, np.minimum(by, 64).astype(a.dtype)), kind, [kind, "u32"]
        case "shf", ["l", "wrap"]:
            return lambda low, high, by: high << (by & 31) | low >> 32 - (by & 31), kind, [kind] * 3
        case "bfe", []:
            return _extract, kind, [kind, "u32", "u32"]
        case "mul" | "mad", ["wide"]:
            return lambda a, b, c=0: a.astype(TYPES[double]) * b + c, double, [kind, kind, double]
        case "add" | "fma", [] | ["rn"] if kind == "f32":
            return lambda *x: _canonical(_SIMPLE[name](*x)), kind, [kind] * 3
        case "max", ["NaN"]:
            return np.maximum, kind, [kind] * 2
        case "max", ["relu"]:
            return lambda a, b: np.maximum(a, b).clip(0), kind, [kind] * 2
        case "mul", ["hi"]:
            return lambda a, b: a.astype(TYPES[double]) * b >> 8 * a.itemsize, kind, [kind] * 2
    if name not in _SIMPLE or not {*modifiers} <= {"lo", "rn", "full", "approx", "ftz", "param"} or "f16" in kind:
        raise NotImplementedError
    function = _SIMPLE[name]
    return (lambda *x: _flush(function(*x))) if "ftz" in modifiers else function, kind, [kind] * 3
