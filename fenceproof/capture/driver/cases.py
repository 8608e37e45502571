"""Groups recorded launches by kernel and shape, and chooses the sizes that are verified."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import prod

from fenceproof.capture.driver.code import Finder, Module
from fenceproof.capture.driver.specs import Specs, integer_fields, specs_of
from fenceproof.capture.driver.trace import Launched
from fenceproof.errors import InputError
from fenceproof.inputs.definitions import parameter_names
from fenceproof.launch.demangle import short_name
from fenceproof.launch.fields import FieldName
from fenceproof.ptx import parse
from fenceproof.ptx.syntax import Function


@dataclass(frozen=True, slots=True)
class Code:
    text: str  # PTX with no other kernel
    target: int  # the compute capability that it is for
    kernel: Function
    fields: Sequence[FieldName]
    names: tuple[str, ...]

    def specs(self, launch: Launched) -> Specs:
        return specs_of(launch, self.kernel, self.fields, self.names)


@dataclass(slots=True, eq=False)
class Case:
    """The launches of a kernel that differ only in their sizes."""

    code: Code
    sizes: dict[Specs, Launched] = field(default_factory=dict)

    @property
    def first(self) -> Launched:
        return next(iter(self.sizes.values()))

    def add(self, launch: Launched) -> None:
        """Of launches that differ only in their buffers, the smallest buffers decide."""
        key = self.code.specs(replace(launch, extents=dict.fromkeys(launch.extents, 1)))
        other = self.sizes.get(key, launch)
        extents = {at: min(size, other.extents.get(at, size)) for at, size in launch.extents.items()}
        is_inner = launch.has_inner_pointer or other.has_inner_pointer
        self.sizes[key] = replace(launch, extents=extents, has_inner_pointer=is_inner)

    def spread(self, most: int) -> list[Launched]:
        """The smallest grid, the largest, and others evenly between."""
        ordered = sorted(self.sizes.values(), key=lambda launch: prod(launch.grid))
        count = min(most, len(ordered))
        return [ordered[index * (len(ordered) - 1) // max(count - 1, 1)] for index in range(count)]


@dataclass(slots=True)
class Cases:
    found: list[Case] = field(default_factory=list)
    without_ptx: list[Launched] = field(default_factory=list)
    failures: list[InputError] = field(default_factory=list)


def cases_of(launches: Sequence[Launched], timeout: float) -> Cases:
    finder, cases = Finder(timeout), Cases()
    codes: dict[tuple[Module, str], Code] = {}
    shapes: dict[tuple[str, str], Case] = {}
    failed: set[str] = set()
    for launch in (launch for launch in launches if launch.name not in failed):
        try:
            if not (module := finder.module_of(launch)):
                cases.without_ptx.append(launch)
                continue
            if (module, launch.name) not in codes:
                codes[module, launch.name] = _code(finder.alone(module, launch.name), module)
        except InputError as error:
            failed.add(launch.name)
            cases.failures.append(InputError(short_name(launch.name), None, error.cause))
            continue
        code = codes[module, launch.name]
        shapes.setdefault((code.text, code.specs(launch).general), Case(code)).add(launch)
    cases.found += shapes.values()
    return cases


def _code(text: str, module: Module) -> Code:
    kernel = parse(text, "its PTX").entries[0]
    names = module.names or parameter_names(text).get(kernel.name, ())
    return Code(text, module.target[0], kernel, integer_fields(kernel), names)
