"""The launches that a kernel is verified for. The command line comes first, then the spec, then the host code."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

from fenceproof.errors import InputError, Undecided
from fenceproof.frames import is_library
from fenceproof.inputs.source import Shape, Source
from fenceproof.launch import Spec, parse_spec, resolve_launch
from fenceproof.launch.demangle import names_kernel
from fenceproof.launch.types import Launch
from fenceproof.ptx.syntax import Function
from fenceproof.report.wording import listed

_FIELDS = ("block", "cluster", "grid", "dynamic_shared")
_NO_SPEC = parse_spec("")


class Plan(NamedTuple):
    """Launches of one shape. `general` covers them all, and each of `exact` has the constants of one."""

    general: Launch
    exact: tuple[Launch, ...] = ()


def plans_of(source: Source, kernel: Function) -> list[Plan | Undecided]:
    """At least one. Raises `InputError` if a launch does not fit the kernel."""
    spec, notes = _own_spec(source, kernel)
    names = zip_longest(spec.names, source.names.get(kernel.name, ()), fillvalue="")
    spec = replace(spec, names=tuple(given or written for given, written in names))
    is_settled = source.given.block or spec.block or _is_a_librarys(kernel)
    written, remarks = _possible(kernel, () if is_settled else source.launches.get(kernel.name, ()))
    notes += remarks
    groups: dict[Shape, list[Shape]] = {}
    for shape in written:
        groups.setdefault(replace(shape, grid=None, arguments=()), []).append(shape)

    def plan(shapes: Sequence[Shape]) -> Plan | Undecided:
        first, origin = shapes[0], listed(list(dict.fromkeys(shape.origin for shape in shapes)), 3)
        grid = first.grid if all(shape.grid == first.grid for shape in shapes) else None
        common = replace(first, grid=grid, arguments=(), origin=origin)
        exact = dict.fromkeys(replace(shape, arguments=_arguments(shape, kernel, spec)) for shape in shapes)
        try:
            general = _launch(source, kernel, spec, common, notes)
            narrower = () if common in exact else [_launch(source, kernel, spec, shape, notes) for shape in exact]
        except Undecided as error:
            if first.block or "[launch]" not in error.remedy:
                return error
            cause = f"the block of the launch at {origin} is not constant, and " if written else ""
            return Undecided(cause + error.cause, error.line, f"give `--block X,Y,Z`, or {error.remedy}")
        return Plan(general, tuple(narrower))

    return [plan(shapes) for shapes in groups.values() or [[Shape()]]]


def _is_a_librarys(kernel: Function) -> bool:
    """CUB's host code has a launch for each architecture's tuning, and picks one as it runs."""
    source = next((instruction.source for instruction in kernel.instructions if instruction.source), None)
    return source is not None and is_library((source, *source.inlined_at)[-1].file)


def _possible(kernel: Function, written: Sequence[Shape]) -> tuple[list[Shape], tuple[str, ...]]:
    """The launches to verify, and what is assumed of the others."""
    constant = {shape.origin for shape in written if shape.block}
    shapes, notes = [], []
    for shape in written:
        # Where the compiler has inlined a function that launches, it also keeps a copy for callers that it cannot see.
        if shape.is_up_to_callers and shape.origin in constant:
            notes.append(f"no caller in another file gives another block to the launch at {shape.origin}")
            continue
        try:
            _checked(kernel, _values(shape), {}, shape.origin)
            shapes.append(shape)
        except InputError as error:
            notes.append(f"no launch as at {shape.origin}{_phrase(_values(shape))}, which would fail: {error.cause}")
    return shapes, tuple(dict.fromkeys(notes))


def _own_spec(source: Source, kernel: Function) -> tuple[Spec, tuple[str, ...]]:
    """The part of the spec that holds for the kernel, and what the report says of it and of the metadata."""
    notes = source.assumptions
    if source.metadata and source.metadata.get("name", kernel.name) != kernel.name:
        notes += ("Triton's metadata describes another kernel, and is not used",)
    if not source.spec:
        return _NO_SPEC, notes
    spec = replace(source.spec.for_kernel(kernel.name), parts=())
    if spec.kernel and not names_kernel(spec.kernel, kernel.name):
        return _NO_SPEC, (*notes, f"{spec.document.file} describes another kernel, and is not used")
    used = {name: value for name, value in _values(spec).items() if name not in _values(source.given)}
    return spec, (*notes, f"the spec {spec.document.file}{_phrase(used)}")


def _arguments(shape: Shape, kernel: Function, spec: Spec) -> tuple[int | None, ...]:
    """None if the spec speaks of parameters: its author has said which values matter."""
    fits = len(shape.arguments) == len(kernel.params) and any(value is not None for value in shape.arguments)
    return shape.arguments if fits and not (spec.domains or spec.relations or spec.unbound) else ()


def _launch(source: Source, kernel: Function, spec: Spec, written: Shape, notes: tuple[str, ...]) -> Launch:
    given = _values(source.given)
    taken = {name: value for name, value in _values(written).items() if name not in _values(spec) | given}
    constants = {at: value for at, value in enumerate(written.arguments) if value is not None}
    if taken or constants:
        domains = _checked(kernel, taken, constants, f"the launch at {written.origin}").domains
        spec = replace(spec, **taken, domains=domains or spec.domains)
        is_idle = taken.get("dynamic_shared") == 0 and all(variable.size is not None for variable in kernel.variables)
        said = {name: value for name, value in taken.items() if not (is_idle and name == "dynamic_shared")}
        notes += (f"a launch as at {written.origin}{_phrase(said, constants)}",) if said or constants else ()
    if given:
        _checked(kernel, given, {}, "the command line")
        spec = replace(spec, **given)
        notes += (f"the launch of the command line{_phrase(given)}",)
    launch = resolve_launch(kernel, spec, source.metadata)
    return replace(launch, assumptions=notes + launch.assumptions)


def _checked(kernel: Function, values: dict[str, Any], constants: dict[int, int], origin: str) -> Spec:
    """Holds the numbers to the rules of a spec, but blames `origin`."""
    lines = [f"launch.{name} = {_shown(value)}" for name, value in values.items()]
    lines += [f"params.{position} = {value}" for position, value in constants.items()]
    try:
        spec = parse_spec("\n".join(lines))
        with suppress(Undecided):
            resolve_launch(kernel, spec)
    except InputError as error:
        raise InputError(origin, None, error.cause) from None
    return spec


def _values(holder: Shape | Spec) -> dict[str, Any]:
    return {name: value for name in _FIELDS if (value := getattr(holder, name)) is not None}


def _shown(value: Any) -> object:
    return list(value) if isinstance(value, tuple) else value


def _phrase(values: dict[str, Any], constants: dict[int, int] | None = None) -> str:
    parts = [
        f"{value} bytes of dynamic shared memory" if name == "dynamic_shared" else f"{name} {_shown(value)}"
        for name, value in values.items()
    ]
    parts += [f"parameter {position} = {value}" for position, value in (constants or {}).items()]
    return f", with {', '.join(parts)}" if parts else ""
