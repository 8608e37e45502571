"""Tensor maps: what a copy's map says, where its box lies, and maps that the kernel itself changes."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache, partial
from math import prod

import numpy as np
from msgspec import Struct

from fenceproof.analyze import Precision
from fenceproof.analyze.flow import Node
from fenceproof.analyze.multiples import known_factor
from fenceproof.analyze.origins import param_key
from fenceproof.errors import Undecided
from fenceproof.isa.effects import BulkCopy, MapCopy, MapFence, MapReplace, Ref, Scope, Unit
from fenceproof.isa.layouts import CHUNK, swizzled
from fenceproof.isa.moves import RANK
from fenceproof.isa.warp import warps_of
from fenceproof.launch.params import TENSOR_MAP_BYTES
from fenceproof.launch.types import TensorMap
from fenceproof.machine.handlers import handles
from fenceproof.machine.memory.accesses import perform
from fenceproof.machine.memory.agreement import same_elements
from fenceproof.machine.memory.lifetimes import written_bytes
from fenceproof.machine.memory.places import (
    Pieces,
    Place,
    check_alignment,
    global_memory,
    global_places,
    require,
    resolve,
    shared_places,
)
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import Apart, TooCoarse, UnknownBox, Violation
from fenceproof.machine.state.footprints import How, Pairs, Token, chunk_pieces
from fenceproof.machine.state.inputs import Memory
from fenceproof.machine.state.tables import Location, MapFields
from fenceproof.machine.sync.groups import gather_warps
from fenceproof.machine.turn import Outcome, Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import partition, restrict
from fenceproof.terms.term import Value, is_varying

MAP_READ = How(False, "tensormap", Unit.BULK_READ)
_WHOLE: Pieces = ((0, TENSOR_MAP_BYTES),)
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2, 4, 4)  # by `elemtype`; the rest are smaller than a byte
_SWIZZLES = (0, 32, 64, 128)
_UNKNOWN_EXTENT = 1 << 14  # elements, of a dimension of a tensor whose shape is not given


class MapUse(Struct, frozen=True):
    key: Hashable  # the map's parameter, or else the instruction that uses it
    size: int  # as its barrier counts it; 0 while it is being inferred
    pieces: Pieces
    element_bytes: int
    box: tuple[int, ...]  # empty if only its size is known
    shape: tuple[int, ...] | None
    tensor: Hashable
    places: tuple[Place, ...]  # of the map itself, if the kernel may write it


def _places(turn: Turn, ref: Ref, how: How) -> tuple[list[Place], Hashable]:
    """A map's checked bytes, and the parameter that holds it or points to it."""
    space, address = resolve(turn, ref)
    if len(users := partition(address, turn.lanes)) > 1:
        raise Apart(next(iter(users.values())))
    if space == "param":
        ((_, (number,)),) = turn.cases(address)
        position, offset = param_key(number)
        declared = turn.run.kernel.function.params[position]
        check_alignment(turn, offset + declared.align, 64, "tensor map's address")
        if offset + TENSOR_MAP_BYTES > (declared.size or 0):
            turn.fail("out-of-bounds", f"a tensor map leaves parameter {position}", turn.event("uses the map"))
        return [], (position, offset)
    if space.startswith("shared"):
        return shared_places(turn, ref, "shared::cta", turn.concrete(address), TENSOR_MAP_BYTES, 64), None
    memory, found = turn.run.inputs.memory_of(address), global_memory(turn, ref, address)
    if memory and memory.size is None and memory.key in turn.run.launch.tensor_maps:
        check_alignment(turn, t.sub(address, memory.start), 64, "tensor map's address")
    places = global_places(turn, *found, _WHOLE, 64, how) if found else []
    return places, memory.key if memory else None


def _location(turn: Turn, places: list[Place]) -> Location | None:
    if len(places) > 1 or (places and (not places[0].sure or not isinstance(places[0].offsets, int))):
        turn.undecided("cannot tell which tensor map this instruction uses")
    return (places[0].region, places[0].offsets) if places and isinstance(places[0].offsets, int) else None


def _fields(turn: Turn, location: Location | None, key: Hashable) -> MapFields:
    if location in turn.state.maps and location is not None:
        return turn.state.maps[location]
    given = next((m for k, m in turn.run.launch.tensor_maps.items() if k == key), None)
    if given is None and (given := turn.run.kernel.copied_maps.get(key)):
        turn.run.assume("each tensor map in a buffer into which the kernel copies one is such a copy")
    if given is None:
        return MapFields((None,) * 5, tensor=key)
    box = (*given.box, *(None,) * (5 - len(given.box)))
    fields = MapFields(box, rank=len(given.box), element_bytes=given.element_bytes, swizzle=given.swizzle, tensor=key)
    return fields._replace(padded_bits=given.padded_bits)


def look_up_map(turn: Turn, effect: BulkCopy, shared: int) -> MapUse:
    run, loads = turn.run, effect.barrier is not None
    ref = effect.source if loads else effect.target
    address = turn.values[ref.slot]
    if (
        isinstance(address, int)
        and run.survey is None
        and (known := run.memo.maps.get((turn.node, address, shared & 1023)))
    ):
        return known
    space = resolve(turn, ref)[0].partition(":")[0]
    if space in ("local", "shared"):
        message = f"a tensor map lies in {space} memory, where a tensor copy cannot read it"
        fix = "pass it as a `const __grid_constant__` parameter, or keep it in global or constant memory"
        turn.fail("out-of-bounds", message, turn.event("uses the map"), fix=fix)
    places, key = _places(turn, ref, MAP_READ)
    fields, in_param = _fields(turn, _location(turn, places), key), space == "param"
    if (
        not in_param
        and not places
        and not run.kernel.has(MapFence)
        and not turn.is_settled("proxy-race", "host-map-without-acquire")
    ):
        message = "a tensor map in global memory is used with no tensormap acquire fence"
        turn.report(Violation("proxy-race", message, (turn.event("uses the map"),), rule="host-map-without-acquire"))
    key = key if in_param or (key and not places) else key if key in run.launch.tensor_maps else turn.node
    rank = 2 if effect.rows or effect.im2col else len(effect.coordinates)
    if fields.rank not in (None, rank):
        message = f"a copy gives {rank} coordinates, but its tensor map has {fields.rank} dimensions"
        turn.fail("out-of-bounds", message, turn.event("uses the map"), fix="give as many as the map has")
    box = [-(-size // step) for size, step in zip(fields.box[:rank], (1, *fields.steps[1:]), strict=False) if size]
    if fields.interleaved:
        turn.undecided("interleaved tensor maps are not supported")
    if len(box) < rank or fields.element_bytes is None:
        size = _inferred_size(turn, key, shared % RANK, loads)
        use = MapUse(key, size, ((0, size),), 1, (), None, fields.tensor or key, tuple(places))
        if isinstance(key, tuple) and size:
            rows = size // TENSOR_MAP_BYTES
            guess = (
                (size,)
                if rank == 1
                else (TENSOR_MAP_BYTES, rows)
                if rows and size % TENSOR_MAP_BYTES == 0
                else (CHUNK, size // CHUNK)
            )
            run.notes.maps_used[key] = TensorMap((*guess, *(1,) * (rank - len(guess))), 1)
    else:
        size, width = fields.element_bytes * (box[0] * effect.rows or prod(box)), fields.swizzle or 0
        if width and (row := box[0] * fields.element_bytes) > width:
            turn.undecided(
                f"the rows of this box have {row} bytes, but its swizzle spans only {width}",
                "check the box in the spec",
            )
        given = next((m for k, m in run.launch.tensor_maps.items() if k == key), None)
        pieces = _box_pieces(shared & 1023, size, box[0] * fields.element_bytes, width)
        use = MapUse(
            key,
            size * (fields.padded_bits or 8) // 8,
            pieces,
            fields.element_bytes,
            tuple(box),
            given.shape if given else None,
            fields.tensor or key,
            tuple(places),
        )
        if given and isinstance(key, tuple):
            run.notes.maps_used[key] = given
    _note_direction(turn, use, loads)
    if in_param and isinstance(address, int):
        run.memo.maps[turn.node, address, shared & 1023] = use
    return use


def check_box_start(turn: Turn, effect: BulkCopy, use: MapUse) -> None:
    """A box starts at a global address that is a multiple of 16."""
    run, innermost = turn.run, effect.coordinates[0]
    if (factor := run.memo.factors.get(innermost)) is None:
        factor = run.memo.factors[innermost] = known_factor(run.kernel.flow, innermost)
    if factor * use.element_bytes % CHUNK == 0:
        return
    if not use.box:
        run.assume("a box whose elements are not known starts at a global address that is a multiple of 16")
    elif turn.node not in run.precision.coordinates:
        run.wish(Precision(coordinates={turn.node}))
    else:
        start = t.scale(t.signed(turn.values[innermost], 32), use.element_bytes)
        check_alignment(turn, start, CHUNK, "box's offset in global memory")


@cache
def _box_pieces(start: int, size: int, row: int, width: int) -> Pieces:
    """A swizzled row takes up the swizzle's whole width, even if it is shorter."""
    if not width or (row == width and size % 128 == 0):
        return ((0, size),)
    dense = np.arange(0, size, CHUNK, dtype=np.int64)
    return chunk_pieces(np.sort(swizzled(start + dense // row * width + dense % row, width)) - start, CHUNK)


def _note_direction(turn: Turn, use: MapUse, loads: bool) -> None:
    run = turn.run
    directions = run.met.directions.setdefault(use.tensor, set())
    directions.add(loads)
    if len(directions) == 2 and use.tensor not in run.precision.both_ways:
        raise TooCoarse(Precision(tensors=True, both_ways={use.tensor}))
    used_otherwise = run.kernel.generic_data & (run.kernel.written if loads else run.kernel.generic_data)
    if use.tensor != use.key and any(origin.name == use.tensor for origin in used_otherwise):
        turn.undecided("one buffer is reached both through a tensor map and through plain addresses")


def _inferred_size(turn: Turn, key: Hashable, offset: int, loads: bool) -> int:
    run, survey = turn.run, turn.run.survey
    if survey is None:
        if run.boxes is None or key not in run.boxes:
            raise UnknownBox(key, turn.node.instruction.line)
        run.notes.inferred[turn.node.instruction.line] = key
        return run.boxes[key]
    survey.lines[key] = turn.node.instruction.line
    if loads:
        survey.loads.setdefault(key, set()).add(offset)
        return 0
    written = written_bytes(turn, turn.group.cta) >> offset
    survey.stores.setdefault(key, {})[offset] = (written + 1 & ~written).bit_length() - 1
    return 0


def tensor_places(turn: Turn, effect: BulkCopy, use: MapUse, how: How) -> list[tuple[Place, Pieces]]:
    """The box in its tensor, counted in elements, with padding so that a box that sticks out meets no other."""
    run, both_ways = turn.run, use.tensor in turn.run.precision.both_ways
    if how.writes:
        run.assume("the boxes of different tensor stores do not overlap, and no store has a negative coordinate")
    if use.tensor in run.precision.given_up:
        run.notes.unchecked_tensors.setdefault(use.tensor, turn.node)
        return []
    if not run.precision.tensors or not (both_ways or (how.writes and use.shape)):
        return []
    if effect.im2col and not both_ways:
        return []
    if effect.rows or effect.im2col or not (use.box or (use.tensor == use.key and not run.kernel.signals)):
        raise _box_is_needed(turn.node)
    coordinates = [
        restrict(turn.facts.settle(t.signed(turn.values[slot], 32)), turn.lanes) for slot in effect.coordinates
    ]
    if not (box := use.box):
        box = (1,) * len(coordinates)
        run.assume("a box that is updated in place overlaps no other, since its shape is not given")
        run.met.corners[use.tensor, how.writes, *coordinates] = turn.node
    for coordinate in coordinates if how.writes and use.box and (use.shape or run.tracing) else ():
        if (thread := require(turn, t.at_least(coordinate))) is not None:
            turn.fail(
                "out-of-bounds", "a tensor store has a negative coordinate", turn.event("starts the store", 1 << thread)
            )
    offset: Value = 0
    pitch, rows, lanes = 1, np.zeros(1, dtype=np.int64), turn.lanes
    for axis, (coordinate, size) in enumerate(zip(coordinates, box, strict=True)):
        extent = use.shape[axis] if use.shape else _UNKNOWN_EXTENT
        if use.shape:
            turn.guard = t.both(turn.guard, t.both(t.less(coordinate, extent), t.less(-size, coordinate)))
        offset = t.add(offset, t.scale(t.add(coordinate, size), pitch))
        rows = (rows + pitch * np.arange(size)[:, None]).ravel() if axis else rows
        pitch *= extent + 2 * size
    if alike := not any(map(is_varying, coordinates)) and not run.tracing:
        turn.lanes = lanes & -lanes
    pieces = tuple((row, box[0]) for row in rows.tolist())
    memory = run.memo.tensors.setdefault(use.tensor, Memory(("tensor", use.tensor), "a tensor", 0))
    places = global_places(turn, memory, offset, pieces, 1, how) if turn.guard != 0 else []
    turn.lanes, turn.guard = lanes, 1
    return [(place._replace(lanes=lanes) if alike else place, pieces) for place in places]


def check_updates_in_place(run: Run) -> None:
    """A box of unknown shape stood as its first element. That is fair only if each one that is loaded is stored."""
    for (tensor, _, *coordinates), node in run.met.corners.items():
        if (tensor, True, *coordinates) not in run.met.corners:
            raise _box_is_needed(node)


def _box_is_needed(copy: Node) -> Undecided:
    cause = "a tensor is both loaded and stored, so its box must be known"
    return Undecided(cause, copy.instruction.line, "add a [[tensor_map]] to the spec")


def _lanes_agree(turn: Turn, place: Place, effect: MapReplace, new: Token, old: Token | None, pairs: Pairs) -> bool:
    return old is None and same_elements(turn, place, 8, [turn.values[effect.value]])(new, old, pairs)


@handles(MapReplace)
def replace_field(turn: Turn, effect: MapReplace) -> None:
    places, key = _places(turn, effect.ref, How(True))
    location = _location(turn, places)
    if location is None:
        turn.undecided("cannot tell which tensor map this instruction changes")
    fields, name = _fields(turn, location, key), effect.field
    if name == "global_address":
        origins = turn.run.kernel.origins.of(Ref(effect.value, 0, "global"))
        fields = fields._replace(tensor=next(iter(origins)).name or turn.node if len(origins) == 1 else turn.node)
    elif effect.value in turn.node.reads:
        value = turn.cases(turn.unsigned(effect.value))[0][1][0]
        if name == "box_dim":
            fields = fields._replace(box=(*fields.box[: effect.index], value, *fields.box[effect.index + 1 :]))
        elif name == "element_stride":
            fields = fields._replace(
                steps=(*fields.steps[: effect.index], value or 1, *fields.steps[effect.index + 1 :])
            )
        elif name == "rank":
            fields = fields._replace(rank=value + 1)
        elif name == "interleave_layout":
            fields = fields._replace(interleaved=bool(value))
        elif name in ("elemtype", "swizzle_mode"):
            table = _ELEMENT_BYTES if name == "elemtype" else _SWIZZLES
            if value >= len(table):
                turn.undecided(f"a tensor map whose `{name}` is {value} is not supported")
            fields = (
                fields._replace(element_bytes=table[value], padded_bits=0)
                if name == "elemtype"
                else fields._replace(swizzle=table[value])
            )
    perform(turn, places[0], _WHOLE, How(True), same_values=partial(_lanes_agree, turn, places[0], effect))
    turn.state.maps[location] = fields


def _release(turn: Turn, threads: int, scope: Scope) -> None:
    tokens = turn.run.tokens
    scope = Scope.GPU if turn.run.strengthened else scope
    turn.state.cause.derive(
        ("map released", scope, turn.group.cta), tokens["generic"] & tokens["write"] & tokens["global"], threads
    )


@handles(MapCopy)
def copy_map(turn: Turn, effect: MapCopy) -> Outcome | None:
    if not gather_warps(turn, whole=True):
        return Outcome.BLOCKED
    state, everyone, planned = turn.state, turn.lanes, []
    reading, writing = How(False), How(True, any_lane=True)
    for warp in warps_of(everyone):
        turn.lanes = warp & -warp
        planned.append((warp, _places(turn, effect.source, reading)[0], _places(turn, effect.target, writing)[0]))
    for warp, sources, targets in planned:
        if not targets:
            turn.undecided("cannot tell where this tensor map is copied to")
        threads, fields = warp << turn.group.cta * turn.run.width, _fields(turn, _location(turn, sources), None)
        # The manual leaves open which lane reads which word, so every lane reads all of them.
        perform(turn, sources[0]._replace(lanes=warp), _WHOLE, reading)
        state.cause.flow(threads, threads, threads, only=perform(turn, targets[0], _WHOLE, writing).bit)
        if (location := _location(turn, targets)) is not None:
            state.maps[location] = fields
        _release(turn, threads, effect.scope)
    turn.lanes = everyone
    return None


@handles(MapFence)
def map_fence(turn: Turn, effect: MapFence) -> None:
    run, cause, cta = turn.run, turn.state.cause, turn.group.cta
    ref = effect.acquires
    # A fence accesses nothing, and warps that have no map run it on a null pointer.
    places: list[Place] = []
    if ref is not None and restrict(turn.values[ref.slot], turn.lanes) != 0:
        places = _places(turn, ref, MAP_READ._replace(unit=Unit.NONE))[0]
    turn.cover("fences")
    turn.record(f"runs `{turn.node.instruction.opcode}`")
    if effect.acquires is None:
        _release(turn, turn.threads, effect.scope)
    for place in places:
        read = run.tokens.access(place.region, *place.shape(_WHOLE), MAP_READ, cta)
        writes = run.tokens.conflicts(read)
        for variant in {
            fact.variant
            for fact in cause.facts
            if isinstance(fact.variant, tuple) and fact.variant[0] == "map released"
        }:
            assert isinstance(variant, tuple)
            if run.strengthened or min(variant[1], effect.scope) >= run.distance(cta, variant[2]):
                cause.derive(("map acquired", cta, read.low), writes, place.lanes << cta * run.width, variant)
