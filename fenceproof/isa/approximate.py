"""Floating point as NumPy computes it. Only tries use it, since it may round otherwise than a GPU."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fenceproof.terms.term import Value, is_concrete, per_thread, thread_values, threads_in

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "fma": lambda a, b, c: a * b + c,
    "min": np.fmin, "max": np.fmax, "neg": np.negative, "abs": np.abs, "rcp": np.reciprocal, "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a), "ex2": np.exp2, "lg2": np.log2, "tanh": np.tanh, "cvt": np.positive,
}  # fmt: skip
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_TYPES = {"f16": "f2", "f32": "f4", "f64": "f8", "s32": "i4", "u32": "u4", "s64": "i8", "u64": "u8"}
_OPCODE = re.compile(r"(\w+)(?:\.(r[nzmp]i)|\.(?:r[nzmp]|ftz|approx|full))*\.(\w+)(?:\.(\w+))?")


@cache
def approximated(opcode: str) -> Callable[..., Value] | None:
    found = _OPCODE.fullmatch(opcode)
    name, mode, target, source = found.groups() if found else ("",) * 4
    if name not in _FUNCTIONS or not _TYPES.keys() >= {target, source or target}:
        return None
    function = _TO_INTEGER.get(mode) or _FUNCTIONS[name]
    result, operand = np.dtype(_TYPES[target]), np.dtype(_TYPES[source or target])

    def numbers(value: Value, threads: int) -> Any:
        bits = [each % (1 << 8 * operand.itemsize) for each in thread_values(value, threads)]
        return np.array(bits, f"u{operand.itemsize}").view(operand).astype(np.float64)

    def compute(*operands: Value) -> Value:
        if not all(map(is_concrete, operands)):
            return 0
        threads = threads_in(operands)
        with np.errstate(all="ignore"):
            computed = function(*(numbers(value, threads) for value in operands)).astype(result)
        return per_thread(computed.view(f"u{result.itemsize}").tolist())

    return compute
