"""The launches that a replay tries. A witness is small, and in a small problem the bytes that race may be padding."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from fenceproof.launch.types import Launch, Param
from fenceproof.ptx.syntax import Function
from fenceproof.replay.arena import lay_out
from fenceproof.replay.counterexample import Counterexample
from fenceproof.replay.errors import CannotRun
from fenceproof.replay.parameters import index_buffers, pointers_of, sizes_of
from fenceproof.replay.program import Program
from fenceproof.replay.protocol import Job
from fenceproof.replay.rewrite import architecture
from fenceproof.results import Value, Witness

PATIENCE = 0.25
MAX_CTAS = 1 << 24
CROWD = 2048  # CTAs
ROOMY = 256  # a whole number of most kernels' tiles


def job_of(
    program: Program,
    patience: float = PATIENCE,
    witness: Witness | None = None,
    observed: str = "",
    random_indices: bool = False,
) -> Job:
    example, module, entry = program.counterexample, program.module, program.entry
    launch, witness = example.launch, witness or example.witness
    if prod(witness.grid) > MAX_CTAS:
        raise CannotRun(f"its grid has more than {MAX_CTAS} CTAs")
    has_dynamic = any(v.space == "shared" and v.size is None for v in (*module.variables, *entry.variables))
    unit = launch.cluster if entry.blocks_are_clusters else (1, 1, 1)
    x, y, z = (count // size for count, size in zip(witness.grid, unit, strict=True))
    code = (module.text[slice(*instruction.span)] for each in module.functions for instruction in each.instructions)
    return Job(
        example.kernel,
        architecture(module),
        (x, y, z),
        launch.block,
        launch.cluster if prod(launch.cluster) > 1 or ".explicitcluster" in module.text else None,
        launch.dynamic_shared if has_dynamic else launch.dynamic_shared or 0,
        lay_out(entry, launch, example.finding, witness, observed, () if random_indices else index_buffers(entry)),
        patience,
        is_cooperative=any("%envreg" in text for text in code),  # where `grid.sync()` finds its counter
        stubs=program.linking.stubs,
    )


def with_larger_sizes(entry: Function, launch: Launch, witness: Witness) -> Witness:
    """What the spec names stays, since `assume` may tie it to others."""
    taken = {*launch.params, *launch.tensor_maps, *witness.pointers, *witness.tensor_maps, *pointers_of(entry)}
    values = {value.key: value for value in witness.values}
    for key, size in sizes_of(entry).items():
        if key not in taken and (key not in values or (values[key].size == size and values[key].value < ROOMY)):
            values[key] = Value(key, size, ROOMY)
    return replace(witness, values=tuple(values.values()))


def with_fewest_ctas(launch: Launch, witness: Witness) -> Witness:
    """Made-up strides can make the outputs of two CTAs overlap."""
    x, y, z = (max(cta[axis] for cta in witness.ctas) + 1 for axis in range(3))
    return replace(witness, grid=launch.grid or (x, y, z))


def with_more_ctas(launch: Launch, witness: Witness) -> Witness:
    """In the first wave every instruction and tensor map misses its cache, which takes longer than most races last."""
    x, y, z = witness.grid
    return replace(witness, grid=launch.grid or (x * max(CROWD // (x * y * z), 1), y, z))


def relaunched(counterexample: Counterexample, launch: Launch) -> Counterexample:
    """In the launch of another spec, such as a recorded one. Of the witness, what that spec allows is kept."""
    witness, given = counterexample.witness, launch.params
    changed = replace(
        witness,
        grid=launch.grid or witness.grid,
        values=tuple(value for value in witness.values if value.key not in given or _allows(given[value.key], value)),
        pointers=tuple(key for key in witness.pointers if key not in given),
        memory=tuple(m for m in witness.memory if not _is_filled(given.get(m.pointer))),
    )
    return replace(counterexample, launch=launch, finding=replace(counterexample.finding, witness=changed))


def _allows(param: Param, given: Value) -> bool:
    is_negative = param.low < 0 and given.value >> 8 * given.size - 1
    value = given.value - (1 << 8 * given.size if is_negative else 0)
    return param.buffer is None and param.low <= value <= param.high and value % param.multiple_of == 0


def _is_filled(param: Param | None) -> bool:
    return bool(param and param.buffer and (param.buffer.fill is not None or param.buffer.words))
