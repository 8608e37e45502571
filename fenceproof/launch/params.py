"""Fits the spec's parameter domains and tensor maps to one kernel."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

from fenceproof.launch.demangle import short_name
from fenceproof.launch.fields import FIELD_BYTES, FieldName
from fenceproof.launch.spec import Domain, Spec
from fenceproof.launch.types import Param, ParamKey, Promise
from fenceproof.ptx.syntax import Function, Variable

TENSOR_MAP_BYTES = 128


def resolve_params(kernel: Function, spec: Spec, assumptions: list[str]) -> dict[ParamKey, Param]:
    params: dict[ParamKey, Param] = {}
    floats = set()
    for domain in (domain for domain in spec.domains if domain.buffer or not domain.written_by):
        try:
            if domain.name.key in params:
                raise ValueError(f"`{domain.key}` and `{params[domain.name.key].name}` name the same bytes")
            params[domain.name.key] = _param(kernel, domain, assumptions)
        except ValueError as error:
            raise spec.document.error(("params", domain.key), str(error)) from None
        if _is_float(kernel, domain):
            floats.add(domain.name.key)
    for name in (name for relation in spec.relations for name in relation.fields):
        try:
            domain = Domain(str(name), name)
            if name.key not in params:
                params[name.key] = _param(kernel, domain, assumptions)
            known = params[name.key]
            if known.buffer or name.key in floats or _is_float(kernel, domain):
                raise ValueError(f"`assume` relates integers, and parameter {known.name} is not one")
            if name.type and (FIELD_BYTES[name.type] != known.size or (name.type[0] == "u" and known.low < 0)):
                raise ValueError(f"`assume` reads parameter {known.name} with another type, `{name.type}`")
        except ValueError as error:
            raise spec.document.error(("assume",), str(error)) from None
    for (first, a), (second, b) in pairwise(sorted(params.items())):
        if first[0] == second[0] and first[1] + a.size > second[1]:
            raise spec.document.error(("params", b.name), f"the fields `{a.name}` and `{b.name}` overlap")
    return params


def resolve_writers(kernel: Function, spec: Spec) -> dict[ParamKey, str]:
    """What is said of a whole struct holds for each pointer in it, unless that field has an entry of its own."""
    writers: dict[ParamKey, str] = {}
    for domain in sorted(spec.domains, key=lambda domain: domain.name.type is not None):
        if domain.written_by:
            position, offset, kind = domain.name
            try:
                size = _size(kernel, domain.name) if kind else _parameter(kernel, position).size or 0
                if size < 8:
                    raise ValueError(f"a pointer has 8 bytes, but parameter {domain.key} has {size}")
            except ValueError as error:
                raise spec.document.error(("params", domain.key), str(error)) from None
            writers |= {(position, at): domain.written_by for at in range(offset, offset + size, 8)}
    return writers


def resolve_promises(kernel: Function, spec: Spec, params: Mapping[ParamKey, Param]) -> dict[ParamKey, Promise]:
    promises: dict[ParamKey, Promise] = {}
    for name, new in (relation.promise for relation in spec.relations if relation.promise):
        old, given = promises.get(name.key, Promise(new.size, new.is_signed)), params.get(name.key)
        try:
            if not (given.buffer if given else _size(kernel, name, "u64") == 8):
                raise ValueError(f"`assume` speaks of the elements of parameter {name}, which is no pointer")
            if given and given.buffer and (given.buffer.fill is not None or given.buffer.words):
                raise ValueError(f"`[params]` already gives contents to the buffer of parameter {given.name}")
            if (old.size, old.is_signed) != (new.size, new.is_signed):
                raise ValueError(f"`assume` gives two types to the elements of parameter {name}")
        except ValueError as error:
            raise spec.document.error(("assume",), str(error)) from None
        both = replace(new, lows=old.lows + new.lows, highs=old.highs + new.highs, rises=old.rises or new.rises)
        promises[name.key] = both
    return promises


def check_tensor_maps(kernel: Function, spec: Spec) -> None:
    for index, (position, offset) in enumerate(spec.tensor_maps):
        try:
            if offset % 8 or offset + 8 > (_parameter(kernel, position).size or 0):
                raise ValueError(f"parameter {position} holds neither a tensor map nor a pointer at byte {offset}")
        except ValueError as error:
            raise spec.document.error(("tensor_map", index, "param"), str(error)) from None


def _parameter(kernel: Function, position: int) -> Variable:
    if position >= len(kernel.params):
        has = f"parameters 0 to {len(kernel.params) - 1}" if kernel.params else "no parameters"
        raise ValueError(f"there is no parameter {position}: `{short_name(kernel.name)}` has {has}")
    return kernel.params[position]


def _size(kernel: Function, name: FieldName, likely: str = "s32") -> int:
    whole = _parameter(kernel, name.position).size or 0
    if name.type is None and (name.offset or whole not in (1, 2, 4, 8)):
        example = f'"{name.position}+{name.offset}:{likely}" or, in `assume`, p{name.position}[{name.offset}:{likely}]'
        raise ValueError(f"parameter {name.position} has {whole} bytes; name a field with its type, as in {example}")
    size = FIELD_BYTES[name.type] if name.type else whole
    if name.offset + size > whole:
        raise ValueError(f"the field `{name}` lies outside parameter {name.position}, which has {whole} bytes")
    return size


def _is_float(kernel: Function, domain: Domain) -> bool:
    declared = domain.name.type or kernel.params[domain.name.position].type
    # LLVM declares a float parameter as `.b32`, so there the value tells.
    return declared[0] == "f" or (declared[0] == "b" and float in (type(domain.low), type(domain.high)))


def _param(kernel: Function, domain: Domain, assumptions: list[str]) -> Param:
    size = _size(kernel, domain.name)
    if domain.buffer:
        if size != 8:
            raise ValueError(f"a pointer has 8 bytes, but parameter {domain.key} has {size}")
        return Param(domain.key, size, buffer=domain.buffer)
    if _is_float(kernel, domain):
        return Param(domain.key, size, *_float_range(domain, size))
    if isinstance(domain.low, float) or isinstance(domain.high, float):
        raise ValueError(f"parameter {domain.key} is an integer")

    half, step = 1 << 8 * size - 1, domain.multiple_of
    given = [bound for bound in (domain.low, domain.high) if bound is not None]
    sign = (domain.name.type or "?")[0]
    if sign == "?":
        # Compilers declare `int` and `unsigned` alike, so only the bounds can tell the sign.
        declared_signed = kernel.params[domain.name.position].type[0] == "s"
        sign = "s" if declared_signed or min(given, default=0) < 0 else "u" if max(given, default=0) >= half else "?"
    least, most = {"s": (-half, half - 1), "u": (0, 2 * half - 1), "?": (0, half - 1)}[sign]
    if not all(least <= bound <= most for bound in given):
        raise ValueError(f"parameter {domain.key} holds values from {least} to {most}")
    low, high = least if domain.low is None else domain.low, most if domain.high is None else domain.high
    if high // step * step < low:
        multiple = f" that is a multiple of {step}" if step > 1 else ""
        raise ValueError(
            f"no launch satisfies the spec: parameter {domain.key} has no value from {low} to {high}{multiple}"
        )
    if sign == "?" and len(given) < 2:
        assumptions.append(
            f"parameter {domain.key} lies in {low}..{high} (PTX does not show its sign; give `min` and `max`)"
        )
    return Param(domain.key, size, low, high, step, is_open=domain.high is None)


def _float_range(domain: Domain, size: int) -> tuple[int, int]:
    """The bits of non-negative floats are ordered as their values are."""
    if size < 2 or domain.multiple_of != 1:
        raise ValueError(f"parameter {domain.key} is a float; give one value, or `min` and `max`")
    if domain.low is None and domain.high is None:
        return 0, (1 << 8 * size) - 1
    low, high = domain.low, math.inf if domain.high is None else domain.high
    if low is None or (repr(low) != repr(high) and not (0 <= low <= high and math.copysign(1, low) > 0)):
        raise ValueError(f"a range of the float parameter {domain.key} needs 0 <= min <= max")
    try:
        first, last = (int.from_bytes(struct.pack("<" + "efd"[size // 4], bound), "little") for bound in (low, high))
    except OverflowError:
        raise ValueError(f"the value does not fit the {size} bytes of parameter {domain.key}") from None
    return first, last
