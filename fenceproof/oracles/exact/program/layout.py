"""Where things lie. Buffers are placed far apart, so that an address names its buffer."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from itertools import product
from math import prod

from fenceproof.errors import Undecided
from fenceproof.launch.types import Buffer, Launch, ParamKey, SharedRegion
from fenceproof.oracles.exact.program.operations import Cta, Region
from fenceproof.ptx.syntax import Address, Dim3, Function, Instruction, Operand, Register, Symbol, Variable

SLOT_BITS = 48
SHARED_WINDOW = 1 << SLOT_BITS
RANK_SHIFT = 24
DYNAMIC_ALIGN = 1024  # of dynamic shared memory, where there is no static variable
PARAMETER_WINDOW, PARAMETER_STRIDE = 1 << 40, 1 << 16
MAX_THREADS = 1024  # of the whole grid

Origin = ParamKey | str  # a parameter or a variable that an address was computed from
_KEEPS_ORIGIN = ("mov", "cvta", "cvt", "add", "sub", "mad", "selp", "or", "xor", "and", "mapa")


def _positions(size: Dim3) -> list[Dim3]:
    return [(x, y, z) for z, y, x in product(*map(range, reversed(size)))]


class Layout:
    def __init__(self, kernel: Function, launch: Launch, in_loops: Collection[Instruction]) -> None:
        self.launch, self.grid = launch, launch.grid or launch.cluster
        if prod(self.grid) * launch.threads > MAX_THREADS:
            raise Undecided(
                f"the exact engine takes at most {MAX_THREADS} threads in all", kernel.line, "give a smaller grid"
            )
        counts = (
            self.grid[0] // launch.cluster[0],
            self.grid[1] // launch.cluster[1],
            self.grid[2] // launch.cluster[2],
        )
        self.cluster_size = prod(launch.cluster)
        self.ctas = [
            Cta(_inside(outer, inner, launch.cluster), cluster, rank)
            for cluster, outer in enumerate(_positions(counts))
            for rank, inner in enumerate(_positions(launch.cluster))
        ]
        self.shared = [Region("shared memory", cta=index) for index in range(len(self.ctas))]
        self.parameter_positions = {param.name: position for position, param in enumerate(kernel.params)}
        self._origins = self._trace(kernel.instructions)
        self.addresses: dict[Origin, int] = {region.name: region.start for region in launch.shared}
        self.addresses |= {
            name: PARAMETER_WINDOW + at * PARAMETER_STRIDE for name, at in self.parameter_positions.items()
        }
        self._slots: dict[int, Region] = {}
        for key in self._pointers(kernel):
            param = launch.params.get(key)
            label = f"the buffer of parameter {param.name if param else key[0]}"
            self._allot(key, Region(label, pointer=key, buffer=param.buffer if param else None))
        for variable in kernel.variables:
            if variable.space in ("global", "const"):
                buffer = Buffer(variable.size) if variable.size else None
                self._allot(
                    variable.name, Region(f"`{variable.name}`", buffer=buffer, contents=variable.initializer or b"")
                )
        self.constants = {self.addresses[variable.name] for variable in kernel.variables if variable.space == "const"}
        self.regions = list(self._slots.values())
        self.alignments = self._alignments((*kernel.variables, *kernel.params))
        self.read_only = self._never_written(kernel.instructions) - self._maybe_polled(in_loops)

    def _allot(self, origin: Origin, region: Region) -> None:
        slot = len(self._slots) + 2
        self._slots[slot], self.addresses[origin] = region, slot << SLOT_BITS

    def _alignments(self, variables: Sequence[Variable]) -> dict[int, int]:
        """What is promised of each variable, by its address."""
        has_static = any(variable.space == "shared" and variable.size is not None for variable in variables)
        promised: dict[int, int] = {}
        for variable in (variable for variable in variables if variable.name in self.addresses):
            align = DYNAMIC_ALIGN if variable.space == "shared" and not has_static else variable.align
            address = self.addresses[variable.name]
            promised[address] = max(align, promised.get(address, 1))
        return promised

    def origins(self, operand: Operand | None) -> frozenset[Origin]:
        if isinstance(operand, Address):
            return self.origins(operand.base)
        if isinstance(operand, Symbol):
            return frozenset((operand.name,))
        return self._origins.get(operand.name, frozenset()) if isinstance(operand, Register) else frozenset()

    def _trace(self, instructions: Sequence[Instruction]) -> dict[str, frozenset[Origin]]:
        self._origins = {}
        changed = True
        while changed:
            changed = False
            for instruction in instructions:
                if (found := self._flow(instruction)) and isinstance(result := instruction.operands[0], Register):
                    changed |= not found <= self.origins(result)
                    self._origins[result.name] = found | self.origins(result)
        return self._origins

    def _flow(self, instruction: Instruction) -> frozenset[Origin]:
        name, sources = instruction.opcode.split(".")[0], instruction.operands[1:]
        if instruction.opcode.startswith("ld.param") and instruction.opcode.endswith("64"):
            key = self.parameter_key(sources[0])
            param = self.launch.params.get(key) if key else None
            return frozenset((key,)) if key and (param is None or param.buffer) else frozenset()
        if name not in _KEEPS_ORIGIN:
            return frozenset()
        kept = sources[2:] if name == "mad" else sources[:1] if name in ("sub", "mapa") else sources
        return frozenset[Origin]().union(*map(self.origins, kept))

    def parameter_key(self, operand: Operand) -> ParamKey | None:
        base = operand.base if isinstance(operand, Address) else None
        if isinstance(operand, Address) and isinstance(base, Symbol) and base.name in self.parameter_positions:
            return self.parameter_positions[base.name], base.offset + operand.offset
        return None

    def _pointers(self, kernel: Function) -> list[ParamKey]:
        """Those that the spec or the PTX marks, and any that is alone in reaching an address."""
        pointers = {key for key, param in self.launch.params.items() if param.buffer}
        pointers |= {(position, 0) for position, param in enumerate(kernel.params) if param.is_pointer}
        for instruction in kernel.instructions:
            is_cast = instruction.opcode.startswith("cvta")
            for operand in instruction.operands:
                found = self.origins(operand) if is_cast or isinstance(operand, Address) else frozenset()
                pointers |= {origin for origin in found if len(found) == 1 and isinstance(origin, tuple)}
        return sorted(key for key in pointers if key not in self.launch.params or self.launch.params[key].buffer)

    def _never_written(self, instructions: Sequence[Instruction]) -> set[Region]:
        """A guess that saves work. A write to one of these is refused when it is met."""
        written: set[Origin] = set()
        for instruction in instructions:
            if instruction.opcode.split(".")[0] in ("st", "atom", "red", "cp"):
                target = next((operand for operand in instruction.operands if isinstance(operand, Address)), None)
                if target and not self.origins(target) and ".shared" not in instruction.opcode:
                    return set()
                written |= self.origins(target)
        placed = ((origin, self._slots.get(address >> SLOT_BITS)) for origin, address in self.addresses.items())
        return {region for origin, region in placed if region and origin not in written}

    def _maybe_polled(self, in_loops: Collection[Instruction]) -> set[Region]:
        """Buffers that may hold a flag which is raised from outside the launch."""
        loads = (i for i in in_loops if re.match(r"ld\.(?!.*shared).*(volatile|relaxed|acquire)", i.opcode))
        origins = [self.origins(load.operands[1]) for load in loads if load.operands[1:]]
        return {r for r in self.regions if r.is_unfilled and any(r.pointer in found or not found for found in origins)}

    def global_region(self, base: int) -> Region | None:
        return self._slots.get(base >> SLOT_BITS)

    def variable_at(self, offset: int) -> SharedRegion:
        """The last that starts at or before `offset`, or else the first."""
        shared = self.launch.shared
        return next((region for region in reversed(shared) if region.start <= offset), shared[0])

    def special(self, name: str, cta: Cta, thread: int) -> int | None:
        """The value of a special register, if the launch fixes it."""
        block, cluster = self.launch.block, self.launch.cluster
        base, _, axis = name.partition(".")
        if axis in ("x", "y", "z"):
            index = "xyz".index(axis)
            position, width = cta.position[index], cluster[index]
            return {
                "%tid": thread // prod(block[:index]) % block[index], "%ntid": block[index], "%ctaid": position,
                "%nctaid": self.grid[index], "%cluster_ctaid": position % width, "%cluster_nctaid": width,
                "%clusterid": position // width, "%nclusterid": self.grid[index] // width,
            }.get(base)  # fmt: skip
        lane = 1 << thread % 32
        return {
            "%laneid": thread % 32, "%cluster_ctarank": cta.rank, "WARP_SZ": 32,
            "%cluster_nctarank": self.cluster_size, "%dynamic_smem_size": self.launch.dynamic_shared,
            "%lanemask_eq": lane, "%lanemask_lt": lane - 1, "%lanemask_le": 2 * lane - 1,
            "%lanemask_ge": 2**32 - lane, "%lanemask_gt": 2**32 - 2 * lane,
        }.get(name)  # fmt: skip


def _inside(outer: Dim3, inner: Dim3, size: Dim3) -> Dim3:
    return outer[0] * size[0] + inner[0], outer[1] * size[1] + inner[1], outer[2] * size[2] + inner[2]
