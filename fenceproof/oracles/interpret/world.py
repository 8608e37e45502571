"""What stays fixed during a run: the launch, its memories, and the columns that agents have in the clocks."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping
from math import prod

import numpy as np

from fenceproof.errors import Undecided
from fenceproof.launch.samples import Data
from fenceproof.launch.types import Buffer, Expression, Field, Launch, Param, ParamKey
from fenceproof.model import Model
from fenceproof.oracles.interpret.clocks import BRIDGES, CLUSTER, CTA, GPU, PRIVATE, Clock
from fenceproof.oracles.interpret.footprints import MAP_BYTES, Map
from fenceproof.oracles.interpret.integers import reader
from fenceproof.oracles.interpret.lanes import WARP, Value, collapse
from fenceproof.oracles.interpret.memory import (
    CALL_PARAMS,
    FIRST_BUFFER,
    MIDDLE,
    RANK_SHIFT,
    WINDOW_BITS,
    Contents,
    Memory,
)
from fenceproof.ptx.syntax import Dim3, Function, Variable
from fenceproof.results import Witness

RELATIONS: dict[str, Callable[..., int]] = {
    "+": lambda *terms: sum(terms), "-": lambda a, *b: a - sum(b) if b else -a, "*": lambda *terms: prod(terms),
    "//": operator.floordiv, "%": operator.mod, "==": operator.eq, "!=": operator.ne, "<": operator.lt,
    "<=": operator.le, ">": operator.gt, ">=": operator.ge, "and": lambda *terms: all(terms),
    "or": lambda *terms: any(terms), "not": operator.not_,
}  # fmt: skip
LANE_MASKS = {"eq": operator.eq, "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}


def _flatten(index: Dim3, shape: Dim3) -> int:
    return index[0] + shape[0] * (index[1] + shape[1] * index[2])


def _zip3(function: Callable[[int, int], int], a: Dim3, b: Dim3) -> Dim3:
    return function(a[0], b[0]), function(a[1], b[1]), function(a[2], b[2])


def _nearest_to_zero(param: Param) -> int:
    step = param.multiple_of
    return -(-param.low // step) * step if param.low > 0 else min(0, param.high // step * step)


class World:
    def __init__(
        self,
        kernel: Function,
        launch: Launch,
        model: Model,
        witness: Witness,
        data: Mapping[ParamKey, Data] | None = None,
    ) -> None:
        """`data` fills buffers that would otherwise hold zeros."""
        self.kernel, self.launch, self.model, self.witness = kernel, launch, model, witness
        self.cluster_size = prod(launch.cluster)
        self.warps_per_cta = -(-launch.threads // WARP)
        ctas = range(len(witness.ctas))
        self.shared = [Memory("shared memory", "shared", cta) for cta in ctas]
        self.tensor = [Memory("tensor memory", "tensor", cta) for cta in ctas]
        self.local, self.params = Memory("local memory", "private"), Memory("parameters", "private")
        self.elsewhere = Memory("global memory", "global", named=False)
        self.buffers: list[Memory] = []
        self.contents = Contents()
        self.addresses: dict[str, int] = {}
        self._lay_out(data or {})
        self._check_launch()

        self.thread_columns = len(ctas) * self.warps_per_cta * WARP
        self.has_copies = any(i.opcode.startswith("cp.async") and "bulk" not in i.opcode for i in kernel.instructions)
        self.starts_early = any(i.opcode == "griddepcontrol.wait" for i in kernel.instructions)
        self._first_agent = PRIVATE + self.thread_columns * (2 if self.has_copies else 1)
        self._agents: dict[Hashable, int] = {}
        self.height = BRIDGES + 2 * len(ctas)
        self.zero = Clock(np.zeros((self.height, self._first_agent + WARP), dtype=np.int32))

    def agent(self, name: Hashable) -> int:
        """The column of a stream of asynchronous operations that complete in order."""
        return self._agents.setdefault(name, self._first_agent + len(self._agents))

    def known_agent(self, name: Hashable) -> int | None:
        return self._agents.get(name)

    def distance(self, a: int, b: int) -> int:
        """The narrowest scope that holds both CTAs."""
        return CTA if a == b else CLUSTER if a // self.cluster_size == b // self.cluster_size else GPU

    def cluster_of(self, cta: int) -> range:
        first = cta - cta % self.cluster_size
        return range(first, first + self.cluster_size)

    def allows(self, pattern: str) -> bool:
        return self.model.rulings[pattern] != "error"

    def buffer_at(self, address: int) -> tuple[Memory, int]:
        index = (address >> WINDOW_BITS) - FIRST_BUFFER
        if 0 <= index < len(self.buffers):
            return self.buffers[index], address % (1 << WINDOW_BITS) - MIDDLE
        return self.elsewhere, address % (1 << 62)

    def _allocate(
        self, name: str, buffer: Buffer | None, named: bool = True, space: str = "global", data: Data | None = None,
        key: ParamKey | None = None,
    ) -> int:  # fmt: skip
        fill = -1 if data else 0x01010101 * (buffer.fill or 0) if buffer else 0
        size, writer = buffer.size if buffer else None, self.launch.written_by.get(key, "") if key else ""
        memory = Memory(name, space, size=size, fill=fill, named=named, data=data, written_by=writer)
        self.buffers.append(memory)
        for offset, word in buffer.words.items() if buffer else ():
            self.contents.write(memory, offset, 4, word)
        return (FIRST_BUFFER + len(self.buffers) - 1 << WINDOW_BITS) + MIDDLE

    def _lay_out(self, data: Mapping[ParamKey, Data]) -> None:
        kernel, launch, witness = self.kernel, self.launch, self.witness
        ends = {"param": 0, "local": 0, "call": CALL_PARAMS}
        for variable in (*kernel.params, *kernel.variables):
            area = "call" if variable.space == "param" and variable not in kernel.params else variable.space
            if area in ends:
                self.addresses[variable.name] = start = -(-ends[area] // variable.align) * variable.align
                ends[area] = start + (variable.size or 0)
            elif area != "shared":
                buffer = Buffer(variable.size) if variable.size else None
                address = self._allocate(variable.name, buffer, space="global" if area == "global" else "private")
                self.addresses[variable.name], initial = address, variable.initializer or b""
                for offset, byte in enumerate(initial):
                    self.contents.write(self.buffers[-1], offset, 1, byte)

        workspace = self._allocate("the workspace of a cooperative launch", Buffer(8, fill=0))
        self.addresses["%envreg1"], self.addresses["%envreg2"] = divmod(workspace, 1 << 32)
        for key, param in launch.params.items():
            self._set(key, param.size, _nearest_to_zero(param))
        for given in witness.values:
            self._set(given.key, given.size, given.value)
        maps = {**launch.tensor_maps, **witness.tensor_maps}
        by_pointer = {key for key in maps if (kernel.params[key[0]].size or 0) - key[1] < MAP_BYTES}
        buffers = {key: param.buffer for key, param in launch.params.items() if param.buffer}
        pointers = {}
        for key in sorted({*buffers, *witness.pointers, *by_pointer, *(loaded.pointer for loaded in witness.memory)}):
            name = f"the buffer of parameter {key[0]}"
            self._set(key, 8, self._allocate(name, buffers.get(key), key in buffers, data=data.get(key), key=key))
            pointers[key] = self.buffers[-1]
        for loaded in witness.memory:
            self.contents.write(pointers[loaded.pointer], loaded.offset, loaded.size, loaded.value)
        for key, tensor_map in maps.items():
            bits = Map.from_spec(tensor_map, self._allocate(f"the tensor of parameter {key[0]}", None, key=key)).bits()
            if key in pointers:
                self.contents.write(pointers[key], 0, MAP_BYTES, bits)
            else:
                self._set(key, MAP_BYTES, bits)

    def parameter_at(self, offset: int) -> Variable:
        return [param for param in self.kernel.params if self.addresses[param.name] <= offset][-1]

    def _offset(self, key: ParamKey) -> int:
        return self.addresses[self.kernel.params[key[0]].name] + key[1]

    def _set(self, key: ParamKey, size: int, value: int) -> None:
        self.contents.write(self.params, self._offset(key), size, value)

    def _evaluate(self, expression: Expression) -> int:
        if isinstance(expression, int):
            return expression
        if isinstance(expression, Field):
            param = self.launch.params[expression.key]
            bits = self.contents.read(self.params, self._offset(expression.key), param.size)
            return reader(8 * param.size, param.low < 0)(bits)
        return RELATIONS[expression.operator](*map(self._evaluate, expression.operands))

    def _check_launch(self) -> None:
        launch, witness = self.launch, self.witness
        for key, param in launch.params.items():
            value = self._evaluate(Field(key))
            if not param.buffer and (not param.low <= value <= param.high or value % param.multiple_of):
                raise Undecided(f"the spec does not allow {value} for parameter {param.name}")
        if not all(map(self._evaluate, launch.relations)):
            raise Undecided("the parameters break the spec's `assume`")
        for key, promise in launch.promises.items():
            elements = {m.offset: m.value for m in witness.memory if (m.pointer, m.size) == (key, promise.size)}
            if not promise.is_kept(elements, self._evaluate):
                raise Undecided(f"the contents of parameter {key[0]} break the spec's `assume`")
        if launch.grid not in (None, witness.grid):
            raise Undecided(f"the grid is {launch.grid}, not {witness.grid}")
        if any(not 0 <= i < n for cta in witness.ctas for i, n in zip(cta, witness.grid, strict=True)):
            raise Undecided("a CTA lies outside the grid")
        ranks = [_flatten(_zip3(operator.mod, cta, launch.cluster), launch.cluster) for cta in witness.ctas]
        if not ranks or ranks != list(range(self.cluster_size)) * (len(ranks) // self.cluster_size):
            raise Undecided("the CTAs are not whole clusters in rank order")
        if len(set(witness.ctas)) < len(ranks):
            raise Undecided("a CTA is named twice")

    def initial(self, name: str, cta: int, warp: int) -> Value:
        """The address of a variable, or the value of a special register. Clocks and counters stand at 0."""
        launch, grid, index, rank = self.launch, self.witness.grid, self.witness.ctas[cta], cta % self.cluster_size
        for region in launch.shared:
            if region.name == name:
                return rank << RANK_SHIFT | region.start
        base, _, axis = name.partition(".")
        if base == "%tid":
            inner, size = prod(launch.block[: "xyz".index(axis)]), launch.block["xyz".index(axis)]
            return collapse(tuple((WARP * warp + lane) // inner % size for lane in range(WARP)))
        if name.startswith("%lanemask_"):
            holds = LANE_MASKS[name[-2:]]
            return tuple(sum(holds(other, lane) << other for other in range(WARP)) for lane in range(WARP))
        triples = {
            "%ntid": launch.block, "%ctaid": index, "%nctaid": grid, "%cluster_nctaid": launch.cluster,
            "%cluster_ctaid": _zip3(operator.mod, index, launch.cluster),
            "%clusterid": _zip3(operator.floordiv, index, launch.cluster),
            "%nclusterid": _zip3(operator.floordiv, grid, launch.cluster),
        }  # fmt: skip
        if base in triples:
            return triples[base]["xyz".index(axis)]
        scalars: dict[str, Value] = {
            "%laneid": tuple(range(WARP)), "%warpid": warp, "%nwarpid": 64, "%smid": _flatten(index, grid),
            "%cluster_ctarank": rank, "WARP_SZ": WARP,
            "%cluster_nctarank": self.cluster_size, "%is_explicit_cluster": int(self.cluster_size > 1),
            "%dynamic_smem_size": launch.dynamic_shared or 0,
        }  # fmt: skip
        return self.addresses.get(name, scalars.get(name, 0))
