"""The instructions of mbarriers and of asynchronous copies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from fenceproof.launch.types import ParamKey, TensorMap
from fenceproof.oracles.exact.program import operations as ops
from fenceproof.oracles.exact.program import values as v
from fenceproof.oracles.exact.program.effects import Modifiers, effect, items, shape_of, strength, written_spans
from fenceproof.oracles.exact.program.lane import Lane
from fenceproof.oracles.exact.program.layout import PARAMETER_STRIDE, PARAMETER_WINDOW
from fenceproof.oracles.exact.program.operations import Region, Span
from fenceproof.oracles.exact.program.values import Term, Value
from fenceproof.ptx.syntax import Address, Operand, Register

MAX_COUNT = (1 << 20) - 1
MAP_ALIGN = 64


def _barriers(
    lane: Lane, operand: Operand, space: str, guard: Value, remote: bool = False
) -> Iterator[tuple[Span, Value]]:
    for span, narrowed in lane.spans(operand, space, 8, guard):
        if not isinstance(span.offset, int) or span.region.cta is None:
            raise lane.refuse("an mbarrier whose address can have many values, or is not shared")
        if remote or span.region.cta == lane.thread.place.cta:
            yield span, narrowed
        else:
            lane.fault(narrowed, "out-of-bounds", "this instruction may not name the mbarrier of another CTA")


def _amounts(lane: Lane, operand: Operand, guard: Value, is_bytes: bool) -> Iterator[tuple[int, Value]]:
    for amount, narrowed in lane.constants(operand, guard, "a count of bytes or arrivals"):
        if amount > MAX_COUNT or not (amount or is_bytes):
            kind = "tx-mismatch" if is_bytes else "arrival-mismatch"
            lane.fault(narrowed, kind, f"an mbarrier cannot count {amount} {'bytes' if is_bytes else 'arrivals'}")
        else:
            yield amount, narrowed


@effect(r"mbarrier\.(?P<mode>init|inval)", "space", "type")
def initialize(lane: Lane, modifiers: Modifiers) -> None:
    operands = lane.instruction.operands
    for barrier, outer in _barriers(lane, operands[0], modifiers.get("space", "generic"), lane.guard):
        if modifiers["mode"] == "inval":
            lane.emit(ops.Invalidate(lane.instruction, outer, barrier))
        else:
            for count, guard in _amounts(lane, operands[1], outer, False):
                lane.emit(ops.Init(lane.instruction, guard, barrier, count))


@effect(r"mbarrier\.arrive", "space", "scope", "type", semantics="release|relaxed", bytes="expect_tx")
def arrive(lane: Lane, modifiers: Modifiers) -> None:
    state, address, *amount = lane.instruction.operands
    scope, _, release = strength(modifiers, "release", "cta")
    is_bytes, positions = "bytes" in modifiers, []
    for barrier, outer in _barriers(lane, address, modifiers.get("space", "generic"), lane.guard, remote=True):
        for number, guard in _amounts(lane, amount[0], outer, is_bytes) if amount else [(1, outer)]:
            positions.append(len(lane.thread.operations))
            count, size = (1, number) if is_bytes else (number, 0)
            lane.emit(ops.Signal(lane.instruction, guard, barrier, count, size, scope, release))
    token = v.symbol(64)
    lane.context.tokens[token] = tuple(positions)
    lane.context.inputs.approximations[token] = lane.instruction.line
    lane.write(state, token, 64)


@effect(r"mbarrier\.(?P<mode>expect|complete)_tx", "space", "scope", "type", semantics="relaxed")
def count_bytes(lane: Lane, modifiers: Modifiers) -> None:
    address, amount = lane.instruction.operands
    scope, sign = strength(modifiers, "relaxed", "cta")[0], 1 if modifiers["mode"] == "expect" else -1
    for barrier, outer in _barriers(lane, address, modifiers.get("space", "generic"), lane.guard, remote=True):
        for size, guard in _amounts(lane, amount, outer, True):
            lane.emit(ops.Signal(lane.instruction, guard, barrier, 0, sign * size, scope, False))


def _tokens(lane: Lane, value: Value, guard: Value) -> Iterator[tuple[tuple[int, ...] | None, Value]]:
    if guard == 0:
        return
    if isinstance(value, Term) and value.op == "ite":
        yield from _tokens(lane, value.args[1], v.both(guard, value.args[0]))
        yield from _tokens(lane, value.args[2], v.both(guard, v.negate(value.args[0])))
    elif isinstance(value, Term) and value in lane.context.tokens:
        yield lane.context.tokens[value], guard
    else:
        raise lane.refuse("an mbarrier's token that does not come straight from an arrival")


@effect(r"mbarrier\.(?:test|try)_wait", "space", "scope", "type", semantics="acquire|relaxed", parity="parity")
def wait(lane: Lane, modifiers: Modifiers) -> None:
    result, address, phase = lane.instruction.operands[:3]
    scope, acquire, _ = strength(modifiers, "acquire", "cta")
    by_parity, passed = "parity" in modifiers, v.symbol(1)
    parity = v.negate(v.apply("=", v.apply("bvand", lane.read(phase, 32), 1, 32), 0, 32)) if by_parity else 0
    for barrier, outer in _barriers(lane, address, modifiers.get("space", "generic"), lane.guard):
        for token, guard in [(None, outer)] if by_parity else _tokens(lane, lane.read(phase, 64), outer):
            lane.emit(ops.Wait(lane.instruction, guard, barrier, parity, token, scope, acquire, passed))
    lane.write(result, v.holds(passed), 1)


@effect(r"cp\.async\.mbarrier\.arrive", "space", "type", counted="noinc")
def arrive_after_copies(lane: Lane, modifiers: Modifiers) -> None:
    for barrier, guard in _barriers(lane, lane.instruction.operands[0], modifiers.get("space", "generic"), lane.guard):
        lane.emit(ops.CopyArrival(lane.instruction, guard, barrier, "counted" in modifiers))


@effect(r"cp\.async(?P<bulk>\.bulk)?\.(?P<mode>commit_group|wait_group|wait_all)", reads_only="read")
def group(lane: Lane, modifiers: Modifiers) -> None:
    bulk, mode = "bulk" in modifiers, modifiers["mode"]
    if mode != "wait_group":
        lane.emit(ops.Commit(lane.instruction, lane.guard, bulk))
    if mode != "commit_group":
        counts = (
            [(0, lane.guard)]
            if mode == "wait_all"
            else lane.constants(lane.instruction.operands[0], lane.guard, "a count")
        )
        for pending, guard in counts:
            lane.emit(ops.GroupWait(lane.instruction, guard, bulk, pending, "reads_only" in modifiers))


@effect(r"cp\.async\.c[ag]\.shared(?:::cta)?\.global", "hint")
def copy(lane: Lane, modifiers: Modifiers) -> None:
    operands = lane.instruction.operands
    target, source, amount, *extra = operands[:-1] if "cache_hint" in lane.instruction.opcode else operands
    for size, sized in lane.constants(amount, lane.guard, "a size"):
        if size not in (4, 8, 16):
            raise lane.refuse(f"a `cp.async` of {size} bytes")
        lengths = [(size, sized)]
        if extra and isinstance(extra[0], Register) and lane.context.widths.get(extra[0].name) == 1:
            ignored = lane.read(extra[0], 1)
            lengths = [(0, v.both(sized, ignored)), (size, v.both(sized, v.negate(ignored)))]
        elif extra:
            lengths = list(lane.constants(extra[0], sized, "a size"))
        for length, outer in lengths:
            if length > size:
                lane.fault(outer, "out-of-bounds", f"a copy of {size} bytes reads {length}")
                continue
            for written, inner in written_spans(lane, target, "shared", size, outer):
                for read, guard in lane.spans(source, "global", length, inner, size) if length else [(None, inner)]:
                    lane.emit(ops.Copy(lane.instruction, guard, False, None, read, written, size))


def skip_copy(lane: Lane) -> None:
    """Notes the bytes that a `cp.async` would have written. Its address is not used, so it has no faults."""
    before, (target, _, amount) = len(lane.thread.operations), lane.instruction.operands[:3]
    found = [
        place
        for size, guard in lane.constants(amount, lane.guard, "a size")
        for place in lane.spans(target, "shared", size, guard)
    ]
    lane.thread.operations[before:] = [ops.SkippedCopy(lane.instruction, guard, span) for span, guard in found]


@effect(
    r"cp\.async\.bulk\.(?P<to>global|shared::cta|shared::cluster)\.(?P<origin>global|shared::cta)",
    "hint",
    completion="bulk_group|mbarrier::complete_tx::bytes",
    multicast="multicast::cluster",
)
def bulk_copy(lane: Lane, modifiers: Modifiers) -> None:
    _check_completion(lane, modifiers)
    target, source, amount = lane.instruction.operands[:3]
    for size, sized in lane.constants(amount, lane.guard, "a size"):
        if size % 16:
            lane.fault(sized, "misaligned", f"the size of a bulk copy, {size}, is no multiple of 16")
            continue
        for written, outer in written_spans(lane, target, modifiers["to"], size, sized, 16):
            for read, inner in lane.spans(source, modifiers["origin"], size, outer, 16):
                if modifiers["to"] == "global":
                    lane.emit(ops.Copy(lane.instruction, inner, True, None, read, written, size))
                else:
                    _bulk_load(lane, modifiers, read, written, inner, lane.instruction.operands[3:])


def _check_completion(lane: Lane, modifiers: Modifiers) -> None:
    if "completion" not in modifiers or (modifiers["completion"] == "bulk_group") != (modifiers["to"] == "global"):
        raise lane.refuse(f"the completion of `{lane.instruction.opcode}`")


def _bulk_load(
    lane: Lane,
    modifiers: Modifiers,
    source: Span | tuple[Value, ...],
    written: Span,
    guard: Value,
    operands: Sequence[Operand],
) -> None:
    """`operands` starts with the mbarrier."""
    layout = lane.context.layout
    read, contents = (source, ()) if isinstance(source, Span) else (None, source)
    for barrier, outer in _barriers(lane, operands[0], modifiers["to"], guard, remote=True):
        if barrier.region is not written.region or (read and read.region is written.region):
            lane.fault(
                outer, "out-of-bounds", "a copy's mbarrier must lie in its target's CTA, and its source must not"
            )
        elif "multicast" not in modifiers:
            lane.emit(ops.Copy(lane.instruction, outer, True, barrier, read, written, written.size, contents))
        else:
            for mask, inner in lane.constants(operands[1], outer, "a multicast mask", 16):
                if mask >> layout.cluster_size:
                    lane.fault(inner, "out-of-bounds", "a multicast names a CTA outside the cluster")
                for rank in (rank for rank in range(layout.cluster_size) if mask >> rank & 1):
                    peer = layout.shared[lane.thread.place.cta - lane.cta.rank + rank]
                    there = Span(peer, written.offset, written.size)
                    lane.emit(
                        ops.Copy(
                            lane.instruction,
                            inner,
                            True,
                            Span(peer, barrier.offset, 8),
                            read,
                            there,
                            written.size,
                            contents,
                        )
                    )


@effect(
    r"cp\.async\.bulk\.tensor\.(?P<rank>[1-5])d\.(?P<to>global|shared::cta|shared::cluster)\.(?:global|shared::cta)",
    "hint",
    mode="tile",
    completion="bulk_group|mbarrier::complete_tx::bytes",
    multicast="multicast::cluster",
)
def tensor_copy(lane: Lane, modifiers: Modifiers) -> None:
    """Boxes are told apart only by their coordinates, so a tensor may not be both loaded and stored."""
    _check_completion(lane, modifiers)
    operands, stores = lane.instruction.operands, modifiers["to"] == "global"
    tensor, tile = operands[:2] if stores else operands[1::-1]
    if not isinstance(tensor, Address):
        raise lane.refuse(f"the operands of `{lane.instruction.opcode}`")
    key, given = _tensor_map(lane, tensor, stores)
    if given.padded_bits:
        raise lane.refuse("a tensor map with padded elements")
    size = prod(given.box) * given.element_bytes
    coordinates = tuple(lane.read(coordinate, 32) for coordinate in items(tensor.rest[0]))
    if not len(coordinates) == int(modifiers["rank"]) == len(given.box):
        raise lane.refuse(f"a copy of rank {modifiers['rank']} with a tensor map of rank {len(given.box)}")
    loose = v.apply("bvand", v.apply("bvmul", coordinates[0], given.element_bytes, 32), 15, 32)
    message = "a box starts at a global address that is no multiple of 16"
    lane.fault(v.both(lane.guard, v.negate(v.apply("=", loose, 0, 32))), "misaligned", message)
    lane.context.assumptions["a tensor overlaps no other tensor and no buffer"] = None
    if stores:
        lane.context.assumptions["tensor stores with different coordinates do not overlap"] = None
        negative = v.some(v.apply("bvslt", coordinate, 0, 32) for coordinate in coordinates)
        lane.fault(v.both(lane.guard, negative), "out-of-bounds", "a tensor store has a negative coordinate")
    for span, guard in lane.spans(tile, "shared::cta" if stores else modifiers["to"], size, lane.guard, 128):
        if stores:
            box = lane.context.boxes.setdefault(
                (key, coordinates), Region(f"a box of the tensor of parameter {key[0]}")
            )
            lane.emit(ops.Copy(lane.instruction, guard, True, None, span, Span(box, 0, size), size))
        else:
            _bulk_load(lane, modifiers, (*key, *coordinates), span, guard, operands[2:])


def _tensor_map(lane: Lane, tensor: Address, stores: bool) -> tuple[ParamKey, TensorMap]:
    layout, address = lane.context.layout, lane.read(tensor.base, 64)
    key = divmod(address + tensor.offset - PARAMETER_WINDOW, PARAMETER_STRIDE) if isinstance(address, int) else None
    given = layout.launch.tensor_maps.get(key) if key else None
    if key is None or given is None:
        raise lane.refuse("a tensor map that is no parameter, or whose box the spec does not give")
    if key[1] % MAP_ALIGN:
        lane.fault(lane.guard, "misaligned", f"the address of a tensor map is no multiple of {MAP_ALIGN}")
    elif layout.alignments[PARAMETER_WINDOW + key[0] * PARAMETER_STRIDE] < MAP_ALIGN:
        lane.give_up(lane.guard, f"a tensor map in a parameter that declares an alignment of less than {MAP_ALIGN}")
    if lane.context.tensors_stored.setdefault(key, stores) != stores:
        raise lane.refuse("a tensor that is both loaded and stored")
    # A swizzle permutes the chunks of each line of 128 bytes.
    row, size = given.box[0] * given.element_bytes, prod(given.box) * given.element_bytes
    if given.swizzle and (size % 128 or row != given.swizzle):
        raise lane.refuse("a swizzled box that does not fill whole lines")
    return key, given


@effect(r"st\.async", "space", "vector", "type", strength="weak|cluster", completion="mbarrier::complete_tx::bytes")
def async_store(lane: Lane, modifiers: Modifiers) -> None:
    (target, _, signal), (_, size) = lane.instruction.operands, shape_of(lane, modifiers)
    space = modifiers.get("space", "generic")
    for written, outer in lane.spans(target, space, size, lane.guard):
        for barrier, guard in _barriers(lane, signal, space, outer, remote=True):
            if barrier.region is written.region and lane.context.layout.cluster_size > 1:
                lane.emit(ops.Copy(lane.instruction, guard, False, barrier, None, written, size))
            else:
                lane.fault(
                    guard, "out-of-bounds", "`st.async` needs a cluster, and its mbarrier in the CTA that it writes"
                )
