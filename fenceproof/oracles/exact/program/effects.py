"""Instructions that touch memory or synchronize. Each pattern lists the modifiers that it understands."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from fenceproof.oracles.exact.events import Scope
from fenceproof.oracles.exact.program import operations as ops
from fenceproof.oracles.exact.program import values as v
from fenceproof.oracles.exact.program.arithmetic import atomic_result, extreme, field, pack, type_bits
from fenceproof.oracles.exact.program.lane import Lane
from fenceproof.oracles.exact.program.layout import PARAMETER_STRIDE, PARAMETER_WINDOW, RANK_SHIFT, SHARED_WINDOW
from fenceproof.oracles.exact.program.operations import Span
from fenceproof.oracles.exact.program.origins import bases, origin_at
from fenceproof.oracles.exact.program.values import Value
from fenceproof.ptx.syntax import Address, Operand, Register, Vector

Modifiers = Mapping[str, str]  # by the name of their group
Effect = Callable[[Lane, Modifiers], None]

GROUPS = {
    "space": "global|const|shared|shared::cta|shared::cluster",
    "scope": "cta|cluster|gpu|sys",
    "vector": "v2|v4|v8",
    "type": "[bsuf](?:8|16|32|64|128)|b?f16(?:x2)?",
    "hint": "ca|cg|cs|lu|cv|wb|wt|nc|noftz"
    "|L[12]::(?:evict_(?:normal|unchanged|first|last)|no_allocate|cache_hint|(?:64|128|256)B)",
    "operation": "and|or|xor|cas|exch|add|inc|dec|min|max",
    "aligned": "aligned",
}
_SCOPES = {"cta": Scope.CTA, "cluster": Scope.CLUSTER, "gpu": Scope.GPU, "gl": Scope.GPU, "sys": Scope.SYS}
_TABLE: list[tuple[re.Pattern[str], Mapping[str, str], Effect]] = []


def effect(stem: str, *groups: str, **own: str) -> Callable[[Effect], Effect]:
    def register(function: Effect) -> Effect:
        _TABLE.append((re.compile(rf"(?:{stem})(?=\.|$)"), {**{g: GROUPS[g] for g in groups}, **own}, function))
        return function

    return register


def find_effect(opcode: str) -> tuple[Effect, Modifiers] | None:
    for stem, groups, function in _TABLE:
        if match := stem.match(opcode):
            modifiers = {name: text for name, text in match.groupdict().items() if text}
            for text in opcode[match.end() :].split(".")[1:]:
                group = next((name for name, pattern in groups.items() if re.fullmatch(pattern, text)), "")
                modifiers["" if group in modifiers and group != "hint" else group] = text
            if "" not in modifiers:
                return function, modifiers
    return None


def items(operand: Operand) -> Sequence[Operand]:
    return operand.items if isinstance(operand, Vector) else (operand,)


def strength(modifiers: Modifiers, semantics: str, scope: str) -> tuple[Scope, bool, bool]:
    """The scope, and whether it acquires and releases, given the instruction's defaults."""
    semantics = modifiers.get("semantics", semantics)
    width = {"weak": Scope.THREAD, "volatile": Scope.SYS}.get(semantics, _SCOPES[modifiers.get("scope", scope)])
    return width, semantics in ("acquire", "acq_rel", "sc"), semantics in ("release", "acq_rel", "sc")


def shape_of(lane: Lane, modifiers: Modifiers) -> tuple[int, int]:
    """The bits of an element and the bytes of the whole access."""
    bits = type_bits(modifiers.get("type", ""))
    if bits is None:
        raise lane.refuse(f"`{lane.instruction.opcode}`, which has no type")
    return bits, bits // 8 * int(modifiers.get("vector", "v1")[1:])


def written_spans(
    lane: Lane, operand: Operand, space: str, size: int, guard: Value, align: int = 0
) -> Iterator[tuple[Span, Value]]:
    for span, narrowed in lane.spans(operand, space, size, guard, align):
        if span.region in lane.context.layout.read_only:
            raise lane.refuse(f"the way in which a write reaches {span.region.label}")
        yield span, narrowed


def _unpack(lane: Lane, whole: Value, modifiers: Modifiers) -> None:
    bits, size = shape_of(lane, modifiers)
    for index, item in enumerate(items(lane.instruction.operands[0])):
        lane.write(item, field(whole, 8 * size, index * bits, bits), bits, modifiers["type"][0] == "s")


@effect(r"ld\.param(?:::entry)?", "vector", "type")
def load_parameter(lane: Lane, modifiers: Modifiers) -> None:
    layout, (bits, _) = lane.context.layout, shape_of(lane, modifiers)
    results, address = lane.instruction.operands
    first = layout.parameter_key(address)
    if first is None and isinstance(address, Address) and isinstance(base := lane.read(address.base, 64), int):
        first = divmod(base + address.offset - PARAMETER_WINDOW, PARAMETER_STRIDE)
    if first is None or not 0 <= first[0] < len(layout.parameter_positions):
        raise lane.refuse("a read of parameters at an address that can have several values")
    for index, item in enumerate(items(results)):
        key = (first[0], first[1] + index * bits // 8)
        pointer = layout.addresses.get(key, 0)
        value = v.resize(pointer, 64, bits) if pointer else lane.context.inputs.parameter(key, bits // 8)
        lane.origin = origin_at(pointer)
        lane.write(item, value, bits, modifiers["type"][0] == "s")


@effect("ld", "space", "scope", "vector", "type", "hint", semantics="weak|volatile|relaxed|acquire")
def load(lane: Lane, modifiers: Modifiers) -> None:
    (bits, size), (results, address) = shape_of(lane, modifiers), lane.instruction.operands[:2]
    scope, acquire, _ = strength(modifiers, "weak", "sys")
    read = lane.context.read_registers
    used = [
        index * bits // 8
        for index, item in enumerate(items(results))
        if isinstance(item, Register) and item.name in read
    ]
    used = used if "vector" in modifiers else [0]
    whole: Value | None = None
    for span, guard in lane.spans(address, modifiers.get("space", "generic"), size, lane.guard):
        if span.region in lane.context.layout.read_only:
            value = lane.context.inputs.contents(span, lane.instruction.line)
        else:
            value = v.symbol(8 * size)
            elements = tuple(Span(span.region, v.apply("bvadd", span.offset, start, 64), bits // 8) for start in used)
            lane.emit(ops.Access(lane.instruction, guard, span, value, None, scope, acquire, used=elements))
        whole = value if whole is None else v.select(guard, value, whole, 8 * size)
    _unpack(lane, 0 if whole is None else whole, modifiers)


@effect("st", "space", "scope", "vector", "type", "hint", semantics="weak|volatile|relaxed|release")
def store(lane: Lane, modifiers: Modifiers) -> None:
    (bits, size), (address, sources) = shape_of(lane, modifiers), lane.instruction.operands[:2]
    scope, _, release = strength(modifiers, "weak", "sys")
    value = pack([lane.read(item, bits) for item in items(sources)], bits)
    for span, guard in written_spans(lane, address, modifiers.get("space", "generic"), size, lane.guard):
        lane.emit(ops.Access(lane.instruction, guard, span, None, value, scope, release=release))


@effect("atom", "space", "scope", "type", "hint", "operation", semantics="relaxed|acquire|release|acq_rel")
@effect("(?P<reduction>red)", "space", "scope", "type", "hint", "operation", semantics="relaxed|release")
def atomic(lane: Lane, modifiers: Modifiers) -> None:
    bits, size = shape_of(lane, modifiers)
    address, *sources = lane.instruction.operands["reduction" not in modifiers :]
    name = modifiers.get("operation", "add")
    operands = [lane.read(source, bits) for source in sources[: 1 + (name == "cas")]]
    whole: Value | None = None
    for span, guard in written_spans(lane, address, modifiers.get("space", "generic"), size, lane.guard):
        old = v.symbol(bits)
        new = atomic_result(name, modifiers["type"], old, operands, bits)
        stored = lane.unknown(bits) if new is None else new
        lane.emit(
            ops.Access(lane.instruction, guard, span, old, stored, *strength(modifiers, "relaxed", "gpu"), (span,))
        )
        whole = old if whole is None else v.select(guard, old, whole, bits)
    if "reduction" not in modifiers:
        _unpack(lane, 0 if whole is None else whole, modifiers)


@effect(r"cvta(?P<back>\.to)?(?:\.param)?", "space", "type")
def convert_address(lane: Lane, modifiers: Modifiers) -> None:
    result, source = lane.instruction.operands
    bits, _ = shape_of(lane, modifiers)
    window = SHARED_WINDOW % (1 << bits) if modifiers.get("space", "").startswith("shared") else 0
    lane.origin = lane.origin_of(source)
    lane.write(
        result, v.apply("bvsub" if "back" in modifiers else "bvadd", lane.read(source, bits), window, bits), bits
    )


@effect(r"isspacep\.(?P<space>global|shared::cluster|shared::cta|shared)")
def is_in_space(lane: Lane, modifiers: Modifiers) -> None:
    (result, source), space = lane.instruction.operands, modifiers["space"]
    window = v.apply("bvsub", lane.read(source, 64), SHARED_WINDOW, 64)
    rank = v.apply("bvlshr", window, RANK_SHIFT, 64)
    inside: Value = 0
    for start, _, guard in bases(lane.origin_of(source), lane.guard):
        if start is None or PARAMETER_WINDOW <= start < SHARED_WINDOW:
            lane.give_up(guard, "a test of an address that does not come from just one buffer or variable")
        elif (start > SHARED_WINDOW) == (space == "global"):
            is_own = v.apply("=", rank, lane.cta.rank, 64) if space in ("shared", "shared::cta") else 1
            inside = v.either(inside, v.both(guard, is_own))
    lane.write(result, inside, 1)


@effect("mapa", "space", "type")
def map_address(lane: Lane, modifiers: Modifiers) -> None:
    (result, source, rank), (bits, _) = lane.instruction.operands, shape_of(lane, modifiers)
    own = v.apply("bvand", lane.read(source, bits), (1 << bits) - 1 - (255 << RANK_SHIFT), bits)
    # A rank that is too large must not wrap around to one that exists.
    moved = v.apply("bvshl", v.resize(extreme("min", lane.read(rank, 32), 255, 32, False), 32, bits), RANK_SHIFT, bits)
    lane.origin = lane.origin_of(source)
    lane.write(result, v.apply("bvadd", own, moved, bits), bits)


@effect(r"fence\.proxy\.async", "space")
def proxy_fence(lane: Lane, modifiers: Modifiers) -> None:
    spaces = lane.context.model.spaces_bridged(lane.instruction.opcode, "async")
    lane.emit(ops.ProxyFence(lane.instruction, lane.guard, spaces))


@effect(r"fence\.mbarrier_init\.release\.cluster")
def init_fence(lane: Lane, modifiers: Modifiers) -> None:
    lane.emit(ops.InitFence(lane.instruction, lane.guard))


@effect("fence", "scope", semantics="acquire|release|acq_rel|sc")
@effect("(?P<legacy>membar)", scope="cta|gl|sys")
def fence(lane: Lane, modifiers: Modifiers) -> None:
    semantics = modifiers.get("semantics", "sc" if "legacy" in modifiers else "acq_rel")
    lane.emit(ops.Fence(lane.instruction, lane.guard, *strength(modifiers, semantics, "sys"), semantics == "sc"))


@effect(r"(?P<stem>bar|barrier)(?:\.cta)?\.(?P<mode>sync|arrive)", "aligned")
def cta_barrier(lane: Lane, modifiers: Modifiers) -> None:
    operands = lane.instruction.operands
    waits, aligned = modifiers["mode"] == "sync", modifiers["stem"] == "bar" or "aligned" in modifiers
    if not waits and len(operands) < 2:
        raise lane.refuse("an arrival that gives no thread count")
    for number, outer in lane.constants(operands[0], lane.guard, "a barrier number"):
        for threads, guard in lane.constants(operands[1], outer, "a thread count") if operands[1:] else [(None, outer)]:
            if number >= 16:
                lane.fault(guard, "out-of-bounds", f"a CTA has no barrier {number}")
            elif threads is not None and (threads == 0 or threads % ops.WARP):
                lane.fault(guard, "arrival-mismatch", "a barrier's thread count is no positive multiple of 32")
            else:
                lane.emit(ops.CtaBarrier(lane.instruction, guard, number, threads, waits, aligned))


@effect(r"barrier\.cluster\.(?P<mode>arrive)", "aligned", semantics="release|relaxed")
@effect(r"barrier\.cluster\.(?P<mode>wait)", "aligned", semantics="acquire")
def cluster_barrier(lane: Lane, modifiers: Modifiers) -> None:
    waits, relaxed = modifiers["mode"] == "wait", modifiers.get("semantics") == "relaxed"
    lane.emit(ops.ClusterBarrier(lane.instruction, lane.guard, waits, relaxed, "aligned" in modifiers))


@effect("trap")
def trap(lane: Lane, modifiers: Modifiers) -> None:
    lane.context.assumptions["a path that ends in `trap` is not checked beyond it"] = None
    lane.emit(ops.Stall(lane.instruction, lane.guard, "trap"))


@effect("nanosleep|prefetch|prefetchu", "space", "type", "hint", level="L1|L2|param|tensormap")
def nothing(lane: Lane, modifiers: Modifiers) -> None:
    """These neither access memory nor order it."""
