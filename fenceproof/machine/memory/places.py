"""From an address operand to bytes of some memory, with the checks of alignment and bounds."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import NamedTuple, NoReturn

from fenceproof.analyze import Precision
from fenceproof.analyze.origins import LOADED, LOST
from fenceproof.isa.effects import Access, Ref, Unit
from fenceproof.isa.moves import RANK, WINDOW, WINDOWS, changes_space, is_unknown_pointer, space_of
from fenceproof.launch.types import SharedRegion
from fenceproof.machine.memory.obligations import leave_open, stays_open
from fenceproof.machine.run import NO_OVERFLOW
from fenceproof.machine.state.events import Apart, TooCoarse, Trapped
from fenceproof.machine.state.footprints import How, Region, Shape, thread_shape
from fenceproof.machine.state.inputs import Memory
from fenceproof.machine.state.notes import Logged
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.blur import opened
from fenceproof.terms.path import NoAnswer, TooManyValues, extremes
from fenceproof.terms.products import multiplied_ratios
from fenceproof.terms.rewrite import first_choice, mask_of, partition, restrict, support
from fenceproof.terms.term import (
    Term,
    Value,
    concrete_part,
    each_thread,
    is_approximate,
    is_concrete,
    is_data,
    is_varying,
    leaves_of,
    memo,
    size_of,
    spacing,
    span,
    stride,
    symbolic_part,
    symbols_of,
)
from fenceproof.terms.wraps import as_sum, wraps_a_product

Pieces = tuple[tuple[int, int], ...]  # start and size
_IN_BOUNDS = "the index is in bounds"
_LARGE_ENOUGH = "no index that depends on the launch or on data runs past the end of dynamic shared memory"
_EXACT = range(0)
_MOST_PIECES = 1 << 14  # of one footprint; beyond that, its gaps are filled
_MOST_OWN_PIECES = 1 << 17  # the same if each thread may have a column of its own: all of shared memory in halves
_LARGE_CLAIM = 40  # atoms
_FEW_CASES = 4  # a guard with so few different instances is decided rather than approximated
_FEW_PLACES = 16
_FEW_FORKING = 4  # but only at so many accesses, since their cases multiply


class Place(NamedTuple):
    region: Region
    offsets: Value  # concrete
    lanes: int
    slack: range = _EXACT  # how far beyond its offset each thread may really be
    sure: bool = True

    def shape(self, pieces: Pieces) -> tuple[Shape, int]:
        base = self.offsets if isinstance(self.offsets, int) else self.offsets.const
        first, size = pieces[0][0], pieces[-1][0] + pieces[-1][1] - pieces[0][0]
        threads = self.lanes.bit_count()
        most = _MOST_OWN_PIECES if threads * size <= self.slack.step else _MOST_PIECES
        if self.slack and (self.slack.step <= size or (len(self.slack) - 1) * threads > most):
            pieces = ((first, size + self.slack[-1]),)
        elif self.slack:
            pieces = tuple((first + distance, size) for distance in self.slack)
        return thread_shape(t.add(self.offsets, -base), self.lanes, pieces), base


def _windows(addresses: Value) -> Value:
    low, high = span(addresses)
    if high - low < WINDOW and space_of(low) == space_of(high):
        return WINDOWS[space_of(low)]
    return each_thread(lambda own: WINDOWS[space_of(own)], addresses)


def _is_as_meant(turn: Turn, address: Value) -> bool:
    """Whether an address that could overflow is taken not to. Each of its cases then settles the sizes in it."""
    run, (low, high) = turn.run, span(address)
    is_plain = isinstance(turn.step.effect, Access) and run.inputs.cluster_size == 1 and not is_concrete(address)
    return run.precision.no_overflow and not run.tracing and is_plain and bool(low < 0 or high >> 32)


def resolve(turn: Turn, ref: Ref) -> tuple[str, Value]:
    """The space that an operand points into, and the address there."""
    address = t.add(turn.values[ref.slot], ref.offset)
    if ref.space == "global":
        return ref.space, address
    if ref.space != "generic":
        shared = ref.space.startswith("shared") or ref.space == "tmem"
        if shared and _is_as_meant(turn, address) and (total := as_sum(address)) is not None:
            turn.run.assume(NO_OVERFLOW)
            return ref.space, restrict(total, turn.lanes)
        return ref.space, restrict(t.unsigned(address, 32) if shared else address, turn.lanes)
    address = _decided(turn, address, changes_space)
    spaces = _windows(concrete_part(address))
    if not isinstance(spaces, int):
        raise Apart(next(iter(partition(spaces, turn.lanes).values())))
    space = space_of(spaces)
    lost = space == "global" and turn.run.inputs.memory_of(address) is None
    lost = lost and (_is_unfollowed(address) or is_unknown_pointer(address))
    if lost and not {"shared", "local"}.isdisjoint(turn.run.kernel.origins.spaces(ref)):
        turn.undecided("cannot tell which space this generic address points into")
    address = t.add(address, -WINDOWS[space])
    return ("shared::cluster", t.unsigned(address, 64)) if space == "shared" else (space, address)


def _decided(turn: Turn, address: Value, matters: Callable[[Value], bool]) -> Value:
    """The address without the choices between pointers that matter."""
    while choice := first_choice(address := restrict(address, turn.lanes), matters):
        if not isinstance(holds := turn.concrete(choice.condition), int):
            raise Apart(mask_of(holds, turn.lanes))
        address = choice.chosen if holds else choice.otherwise
    return address


def _is_unfollowed(address: Value) -> bool:
    return any(symbol.op in ("local", "opaque") for symbol in symbols_of([address]))


def require(turn: Turn, condition: Value, claim: str = "the operands are valid", kind: str = "") -> int | None:
    """A thread that takes the step although `condition` can fail in it. A claim of some `kind` can stay open."""
    if condition == 1:
        return None
    path, holds = turn.path_for(claim), t.either(t.negate(turn.guard), condition)
    if kind and wraps_a_product(holds) and not turn.run.precision.no_overflow:  # an example of that is slow to find
        is_settled = not path.possible(t.negate(holds), turn.lanes, quick=True)
        if is_settled or leave_open(turn, kind, claim, [turn.node]):
            return None
    try:
        return path.counterexample(holds, turn.lanes)
    except NoAnswer:
        if not (kind and leave_open(turn, kind, claim, [turn.node])):
            turn.undecided(f"the solver could not decide whether {claim}")
        return None


def _breaks(turn: Turn, kind: str, claim: str, condition: Value) -> int | None:
    """As `require`, but a claim that turns on what is not computed is left open."""
    if condition == 1 or kind in turn.run.launch.unchecked:
        return None
    failure = restrict(t.both(turn.guard, t.negate(condition)), turn.lanes)
    is_blurred = bool(turn.run.notes.open) and any(leaf.op == "named" for leaf in leaves_of([failure]))
    may_stay_open = is_blurred or is_approximate(failure) or turn.run.launch.excuses(kind, turn.node.instruction)
    # A run that has left one claim open proves nothing, so no other is worth a long query.
    is_hopeless = bool(turn.run.notes.open) and size_of(failure) > _LARGE_CLAIM
    if may_stay_open and (
        stays_open(turn, kind, [turn.node]) or not (is_hopeless or turn.path_for(claim).possible(failure, turn.lanes))
    ):
        return None
    if may_stay_open and leave_open(turn, kind, claim, [turn.node]):
        return None
    return require(turn, condition, claim, kind)


def _fail(turn: Turn, kind: str, thread: int, message: str, text: str, fix: str) -> NoReturn:
    turn.fail(kind, message, turn.event(text, 1 << thread), fix=fix)


def check_alignment(turn: Turn, address: Value, align: int, what: str = "address") -> None:
    if not stride(address) % align:
        return
    if (thread := _breaks(turn, "misaligned", f"the {what} is aligned", t.equal(t.mod(address, align)))) is not None:
        name = turn.node.name
        rest = restrict(turn.facts.settle(t.mod(address, align)), 1 << thread)
        text = f"gives `{name}` " + (
            f"the {what} {rest} modulo {align}" if isinstance(rest, int) else f"a misaligned {what}"
        )
        _fail(
            turn,
            "misaligned",
            thread,
            f"`{name}` needs its {what} to be a multiple of {align}",
            text,
            f"make the {what} a multiple of {align}",
        )


def _homes(turn: Turn, ref: Ref | None) -> list[SharedRegion]:
    """The variables that a shared address may have come from."""
    run = turn.run
    if (homes := run.memo.homes.get(ref)) is None:
        names = {origin.name for origin in run.kernel.origins.of(ref)} if ref else set()
        homes = run.memo.homes[ref] = [r for r in run.launch.shared if r.name in names] or list(run.launch.shared)
    return list(homes)


def span_of_homes(turn: Turn, ref: Ref) -> tuple[int, int]:
    homes = _homes(turn, ref)
    return homes[0].start, max(home.start + home.size for home in homes)


def _note_layout(turn: Turn, ref: Ref, align: int) -> None:
    """What an access that is in bounds and aligned owes to our layout of the variables."""
    run, homes = turn.run, _homes(turn, ref)
    if len(run.launch.shared) == 1:
        return
    if len({home.start for home in homes}) > 1:
        pairs = pairwise(run.launch.shared)
        gap = min(after.start - home.start - home.size for home, after in pairs if after.start != home.start)
        run.assume(f"an address that may be in one of several shared variables misses its own by under {gap} bytes")
    for home in homes:
        if home.start % align:
            run.notes.leans_on_layout = True
        elif any(v.name == home.name and v.align < align for v in run.kernel.function.variables):
            run.assume("shared variables are packed from a multiple of 1024, in any order")


def _is_dynamic(turn: Turn, home: SharedRegion) -> bool:
    return any(v.name == home.name and v.size is None for v in turn.run.kernel.function.variables)


def _is_sized_by_host(turn: Turn, homes: list[SharedRegion], ends: Value) -> bool:
    """Whether the ends depend on the launch, and lie in dynamic shared memory of a size that nothing gives."""
    if turn.run.launch.dynamic_shared is not None or (is_concrete(ends) and not turn.run.inputs.sample):
        return False
    return bool(homes) and all(_is_dynamic(turn, home) for home in homes)


def _take_as_inside(turn: Turn, home: SharedRegion, offsets: Value, size: Value, inside: Value) -> Value:
    """What is left to show, since a launch that asks for more than the hardware has does not start."""
    is_behind_start = t.at_least(t.congruent(offsets, 32), home.start)
    if turn.run.inputs.sample and is_behind_start == 1:
        raise Trapped
    if not turn.path_for(_IN_BOUNDS).possible(t.both(turn.guard, t.negate(inside)), turn.lanes, quick=True):
        return 1
    turn.run.assume(_LARGE_ENOUGH)
    fits = extremes(t.at_least(home.start + home.size, t.add(t.congruent(offsets, 32), size)))
    if fits and turn.guard == 1 and _is_in_array(turn, offsets):  # a store under a guard would fill no row
        turn.facts.assume(fits[1])
    else:
        turn.guard = t.both(turn.guard, t.either(inside, t.negate(is_behind_start)))
    return is_behind_start


def check_shared_bounds(turn: Turn, ref: Ref | None, offsets: Value, size: Value) -> None:
    homes, (low, high) = _homes(turn, ref), span(offsets)
    if isinstance(size, int) and any(home.start <= low and high + size <= home.start + home.size for home in homes):
        return
    inside: Value = 0
    for home in homes:
        inside = t.either(
            inside, t.both(t.at_least(offsets, home.start), t.at_least(home.start + home.size, t.add(offsets, size)))
        )
    if inside != 1 and _is_sized_by_host(turn, homes, t.add(offsets, size)):
        inside = _take_as_inside(turn, homes[0], offsets, size, inside)
    if (thread := _breaks(turn, "out-of-bounds", _IN_BOUNDS, inside)) is None:
        return
    at = restrict(turn.facts.settle(offsets), 1 << thread)
    if not homes:
        _fail(turn, "out-of-bounds", thread, "the kernel has no shared memory", "accesses shared memory", "")
    home = next((h for h in reversed(homes) if not isinstance(at, int) or h.start <= at), homes[0])
    known = isinstance(at, int) and isinstance(size, int)
    where = f"bytes {t.sub(at, home.start)}..{t.sub(t.add(at, size), home.start)}" if known else "bytes outside it"
    dynamic = _is_dynamic(turn, home)
    name = "dynamic shared memory" if dynamic else f"`{home.label}`"
    fix = f"keep the index inside {name}, or make it larger" + (" (`dynamic_shared` in the spec)" if dynamic else "")
    _fail(
        turn,
        "out-of-bounds",
        thread,
        f"an access leaves {name}, which has {home.size} bytes",
        f"accesses {where} of {name}",
        fix,
    )


def owner_of(turn: Turn, rank: int, space: str, lanes: int) -> int:
    """The CTA whose shared memory has that rank."""
    run, cta = turn.run, turn.group.cta
    ctas = run.cluster_ctas(cta)
    if rank >= len(ctas) or (space == "shared::cta" and ctas[rank] != cta):
        message = f"an address names rank {rank}, but the cluster has {len(ctas)} CTAs"
        if rank < len(ctas):
            message = f"`{turn.node.name}` may only use its own CTA's shared memory here"
        if rank > 16:
            message = "an address lies outside shared memory"
        turn.fail("out-of-bounds", message, turn.event(f"uses a shared address of rank {rank}", lanes))
    return ctas[rank]


def shared_spot(turn: Turn, ref: Ref, space: str, address: int, size: int, align: int) -> tuple[int, int]:
    """The CTA and offset of one concrete shared address."""
    key = (ref, space, address, size, align, turn.group.cta)
    if (found := turn.run.memo.spots.get(key)) is None:
        if not space.startswith("shared"):
            turn.fail(
                "out-of-bounds", f"`{turn.node.name}` needs a shared address", turn.event(f"passes a {space} address")
            )
        cta = owner_of(turn, address // RANK, space, turn.lanes)
        check_alignment(turn, address, align)
        check_shared_bounds(turn, ref, address % RANK, size)
        _note_layout(turn, ref, align)
        found = turn.run.memo.spots[key] = cta, address % RANK
    return found


def is_exact(turn: Turn) -> bool:
    return turn.run.tracing or turn.node in turn.run.precision.exact


def narrow(turn: Turn) -> None:
    """Decides the guard where that is cheap or needed. Otherwise only drops the lanes in which it cannot hold."""
    if turn.guard == 1 or turn.step.effect.blocks:
        return
    if (lanes := support(turn.guard, turn.lanes)) != turn.lanes:
        turn.lanes, turn.guard = lanes, restrict(turn.guard, lanes) if lanes else 0
    if not turn.lanes or turn.stands_for_many:
        return
    is_in_sweep = any(loop in turn.run.program.counts for loop in turn.node.block.loops)
    writes_row = turn.node in turn.run.program.array_accesses and not (_only_reads(turn) or is_in_sweep)
    bounds = extremes(turn.guard) if writes_row else None
    if bounds and not is_data(turn.guard) and turn.path.decide(bounds[1], first=False):
        turn.guard = 1  # only a ragged last row is not whole
        return
    has_many_cases = not is_exact(turn) and _distinct_threads(turn.guard) > 4 * _FEW_CASES
    if has_many_cases and all(turn.facts.truth(end) is None for end in extremes(turn.guard) or ()):
        return
    instances = partition(turn.guard, turn.lanes)
    undecided = [p for p in instances if turn.facts.truth(p) is None]
    inputs_only = all(s.op == "input" for p in undecided if isinstance(p, Term) for s in p.symbols)
    forking = turn.run.met.forking_accesses
    may_fork = not (_only_reads(turn) or is_in_sweep) and (turn.node in forking or len(forking) < _FEW_FORKING)
    if is_exact(turn) or len(undecided) <= may_fork * (_FEW_CASES if inputs_only else not is_data(turn.guard)):
        forking.update([turn.node] if undecided and not is_exact(turn) else ())
        turn.decide_guard()
    else:
        turn.lanes = sum(lanes for p, lanes in instances.items() if turn.facts.truth(p) is not False)


@memo
def _distinct_threads(value: Value) -> int:
    """The most different values in any one table of lanes in a term."""
    if not isinstance(value, Term) or not value.varying:
        return 1
    inner = (_distinct_threads(arg) for part, _ in value.parts for arg in part.args)
    return max(len(set(value.lanes.values)) if value.lanes else 1, *inner, 1)


def _only_reads(turn: Turn) -> bool:
    """Into registers that decide nothing, with no async proxy. So a superset of its bytes is likely to do."""
    effect = turn.step.effect
    is_load = type(effect) is Access and not (effect.writes or any(map(turn.is_used, effect.results)))
    return is_load and turn.run.program.has_one_proxy


def _moves_with_inputs(turn: Turn, offset: Value) -> bool:
    """With a size, or with data."""
    is_plain = type(turn.step.effect) is Access and turn.run.program.is_synchronous
    return is_plain and (is_data(offset) or any(s.name in turn.run.inputs.fields for s in symbols_of([offset])))


def _is_in_array(turn: Turn, offset: Value) -> bool:
    return turn.node in turn.run.program.array_accesses and _is_local(offset)


def _is_worth_its_cases(turn: Turn, offset: Value) -> bool:
    if is_varying(offset) or any(s.op in ("loaded", "opaque") for s in symbols_of([offset])):
        return False
    if isinstance(offset, int) or not (
        _only_reads(turn) or _is_in_array(turn, offset) or _moves_with_inputs(turn, offset)
    ):
        return True
    low, high = turn.facts.bounds(offset)
    return high - low < (_FEW_CASES if _is_in_array(turn, offset) else _FEW_PLACES) * spacing(offset)


def _is_always(turn: Turn, offset: Value, value: int) -> bool:
    """Wherever the access happens, as in a loop so short that its unrolled part runs only if no trip was peeled."""
    if turn.guard == 1 or turn.stands_for_many or not turn.run.precision.unblurred:
        return False
    differs = t.both(turn.guard, t.negate(t.equal(offset, value)))
    return not turn.path_for("this access has one address").possible(differs, turn.lanes, quick=True)


def _numbers(turn: Turn, address: Value, size: int) -> tuple[Value, range]:
    """Concrete addresses, and how far beyond them the real ones may lie."""
    address = restrict(address, turn.lanes)
    if is_concrete(address):
        return address, _EXACT
    rest = symbolic_part(turn.facts.settle(symbolic_part(address)))
    if not turn.stands_for_many and (is_exact(turn) or _is_worth_its_cases(turn, rest)):
        try:
            return turn.concrete(address), _EXACT
        except TooManyValues:
            if is_exact(turn):
                raise
    low, high = turn.facts.bounds(symbolic_part(address))
    step = spacing(symbolic_part(address))
    low += -low % step
    if high - low < _FEW_CASES * step and _is_always(turn, symbolic_part(address), low):
        return t.add(concrete_part(address), low), _EXACT
    turn.vague_address = address, size
    return t.add(concrete_part(address), low), range(0, high - low + 1, step)


def _possible_ranks(turn: Turn, space: str, ranks: Value) -> range:
    """Those that the data of any thread may choose."""
    (low, high), size = span(ranks), turn.run.inputs.cluster_size
    own = turn.group.cta % size
    allowed = range(own, own + 1) if space == "shared::cta" else range(size)
    inside = t.both(t.at_least(ranks, allowed.start), t.less(ranks, allowed.stop))
    if (thread := _breaks(turn, "out-of-bounds", _IN_BOUNDS, inside)) is not None:
        fix = "keep the rank and the index in range"
        _fail(turn, "out-of-bounds", thread, "an address lies outside shared memory", "uses such an address", fix)
    return range(max(low, allowed.start), min(high + 1, allowed.stop)) or allowed


def _is_far_out(space: str, address: Value) -> bool:
    """So far that its bits would name another CTA, which it cannot mean."""
    return space == "shared::cta" and span(address)[1] >= RANK


def _plainest(turn: Turn, address: Value) -> Value:
    """Without the signs and overflows that the path rules out. Threads that choose another array go apart."""
    for _ in range(2):
        address = turn.facts.settle(turn.facts.without_wraps(opened(address, lambda part: part.op == "loaded")))
    choice = first_choice(address, lambda step: not is_concrete(step))
    if choice and is_concrete(choice.condition) and not turn.group.folds:
        raise Apart(mask_of(choice.condition, turn.lanes))
    return address


def shared_places(turn: Turn, ref: Ref, space: str, address: Value, size: int, align: int) -> list[Place]:
    narrow(turn)
    if not turn.lanes:
        return []
    address = restrict(address, turn.lanes)
    if not is_concrete(address) and (turn.node in turn.run.program.array_accesses or multiplied_ratios(address)):
        address = _plainest(turn, address)
    own = turn.group.cta % turn.run.inputs.cluster_size
    if turn.run.inputs.cluster_size == 1 and (not is_concrete(address) or _is_far_out(space, address)):
        # One query covers all values, so a bad one is found without trying them in turn.
        check_alignment(turn, address, align)
        check_shared_bounds(turn, ref, address, size)
        ranks: Value = own
    else:
        ranks = t.div(address, RANK)
    is_plain = isinstance(turn.step.effect, Access) and not is_exact(turn)
    possible = _possible_ranks(turn, space, ranks) if is_plain and is_varying(ranks) and is_data(ranks) else None
    ranks = ranks if possible else turn.concrete(ranks)
    offsets, slack = _numbers(turn, t.sub(address, t.scale(ranks, RANK)), size)
    if not slack and turn.guard != 1 and not 0 <= span(offsets)[0] <= span(offsets)[1] < RANK:
        turn.decide_guard()  # only threads that are left out can have such an address
        if not turn.lanes:
            return []
        offsets = restrict(offsets, turn.lanes)
    if possible and len(possible) > 1:  # it initializes no CTA's bytes for sure
        turn.guard = t.both(turn.guard, turn.fresh(1, turn.run.thread_ids))
    if possible and not slack:
        turn.vague_address, slack = (offsets, size), range(1)
    if slack:
        check_alignment(turn, address, align)
        check_shared_bounds(turn, ref, t.sub(address, t.scale(ranks, RANK)), size)
        first, end = span_of_homes(turn, ref)
        if span(offsets)[0] < first or span(offsets)[1] > end:
            offsets = t.add(t.mod(t.add(offsets, -first), slack.step), first) if slack.step < end - first else first
            slack = range(0, end - first, slack.step if slack.step < end - first else 1)
        slack = slack[: max(1, (end - size - span(offsets)[0]) // slack.step + 1)]
    places = []
    for rank, lanes in (dict.fromkeys(possible, turn.lanes) if possible else partition(ranks, turn.lanes)).items():
        assert isinstance(rank, int)
        cta = owner_of(turn, rank, space, lanes)
        places.append(
            Place(Region("shared", cta), restrict(offsets, lanes), lanes, slack, turn.guard == 1 and not slack)
        )
    if not slack:
        check_alignment(turn, offsets, align)
        check_shared_bounds(turn, ref, offsets, size)
    _note_layout(turn, ref, align)
    return places


def _as_offset(value: Value) -> Value:
    """Fields of one record keep one symbolic part. That errs only next to 2^63, which lies in no buffer either way."""
    near = t.signed(concrete_part(value), 64)
    if is_concrete(value) or max(map(abs, span(near))) >> 40:
        return t.signed(value, 64)
    return t.add(t.signed(symbolic_part(value), 64), near)


def global_memory(turn: Turn, ref: Ref, address: Value) -> tuple[Memory, Value] | None:
    """The buffer that a global address lies in, and the offset there, if accesses to it are checked."""
    run = turn.run
    if (turn.node, ref) in run.program.slice.untracked:
        return None

    def is_checked(memory: Memory | None) -> bool:
        return memory is not None and (run.precision.all_global or memory.origin in run.kernel.tracked)

    @cache
    def names_checked(value: Value) -> bool:
        """Not through an index, a condition, or the address of a load."""
        parts = (part for part, _ in value.parts) if isinstance(value, Term) else ()
        return any(
            is_checked(run.inputs.memories.get(part))
            or (part.op not in ("loaded", "ge", "eq", "and") and any(map(names_checked, part.args)))
            for part in parts
        )

    def matters(value: Value) -> bool:
        """A choice against an unchecked pointer may be one for a checked one that has come back from memory."""
        may_return = isinstance(value, Term) and not returning.isdisjoint(run.kernel.tracked)
        return names_checked(value) or (may_return and run.inputs.memory_of(t.scale(value, -1)) is not None)

    origins = run.kernel.origins.of(ref)
    returning = run.kernel.origins.stored if LOST in origins else set()
    if first_choice(address, matters):
        address = _decided(turn, address, matters)
    if memory := run.inputs.memory_of(address):
        return (memory, _as_offset(t.sub(address, memory.start))) if is_checked(memory) else None
    if run.inputs.sample and (ref.space == "global" or LOADED in origins):
        return None  # a sample has only numbers for the pointers that lie in memory
    suspects = run.kernel.tracked & (origins - {LOST} | returning)
    if {origin.space for origin in origins} == {"shared"} and is_concrete(address) and require(turn, 0) is not None:
        turn.fail("out-of-bounds", "a shared address is used as a global one", turn.event("accesses global memory"))
    lost = names_checked(address) or (
        suspects and (_is_unfollowed(address) or is_concrete(address) or LOADED in origins)
    )
    if lost and turn.path.possible(turn.guard, turn.lanes):
        if isinstance(address, int) and turn.guard == 1:
            turn.fail("out-of-bounds", "an address points into no buffer", turn.event(f"accesses address {address:#x}"))
        turn.undecided("cannot tell which buffer this address points into")
    return None


def global_places(
    turn: Turn, memory: Memory, offset: Value, pieces: Pieces, align: int, how: How, size: Value | None = None
) -> list[Place]:
    """Checks the bounds, logs the access, and gives its bytes if the buffer is followed access by access."""
    run, precision = turn.run, turn.run.precision
    shadowed = precision.all_global or run.tracing or memory.key in precision.shadowed
    if shadowed:
        narrow(turn)
    if not turn.lanes:
        return []
    # The whole table of lanes is logged, so that the accesses of different sets of threads can be taken together.
    whole, offset = offset, restrict(offset, turn.lanes)
    if memory.size is not None:
        check_alignment(turn, offset, align)
        if any(v.name == memory.key and v.align < align for v in run.kernel.function.variables):
            run.assume(f"{memory.label} is aligned to {align}, which is more than it declares")
        end = t.add(offset, pieces[-1][0] + pieces[-1][1] if size is None else size)
        if (
            thread := _breaks(
                turn, "out-of-bounds", _IN_BOUNDS, t.both(t.at_least(offset), t.at_least(memory.size, end))
            )
        ) is not None:
            low, high = (restrict(turn.facts.settle(v), 1 << thread) for v in (offset, end))
            where = f"bytes {low}..{high}" if isinstance(low, int) and isinstance(high, int) else "bytes outside"
            message = f"an access leaves {memory.label}, which has {memory.size} bytes"
            _fail(
                turn,
                "out-of-bounds",
                thread,
                message,
                f"accesses {where} of {memory.label}",
                "check the index, or the size in the spec",
            )
    shift = symbolic_part(offset)
    if shadowed and (
        is_varying(shift)
        or (memory.key, "concrete") in precision.shadowed
        or run.tracing
        or precision.all_global
        or _is_local(shift)
    ):
        offsets, slack = _numbers(turn, offset, pieces[-1][0] + pieces[-1][1])
        if slack and not is_exact(turn) and (memory.size is None or slack[-1] > 1 << 20):
            raise TooCoarse(Precision(exact={turn.node}))
        place = Place(Region("global", memory.key), offsets, turn.lanes, slack, turn.guard == 1 and not slack)
    else:
        place = Place(Region("global", memory.key, shift), concrete_part(offset), turn.lanes, sure=turn.guard == 1)
    if not (run.tracing or precision.all_global) and _may_be_written(turn, memory):
        _log(turn, memory, offset if is_varying(symbolic_part(whole)) else whole, pieces, how, shadowed)
    turn.cover("writes" if how.writes else "reads", memory.label, how.unit)
    return [place] if shadowed else []


def _is_local(value: Value) -> bool:
    return isinstance(value, Term) and any(symbol.op == "local" for symbol in value.symbols)


def _may_be_written(turn: Turn, memory: Memory) -> bool:
    return memory.start == 0 or not turn.run.kernel.written.isdisjoint((memory.origin, LOST))


def _log(turn: Turn, memory: Memory, offset: Value, pieces: Pieces, how: How, shadowed: bool) -> None:
    run = turn.run
    base, guard = offset if isinstance(offset, int) else offset.const, restrict(turn.guard, turn.lanes)
    is_read_only = how.role == "read-only" and memory.origin not in run.kernel.trusted
    # A thread's own order does not cover its asynchronous accesses, nor those that the model leaves out.
    instance = turn.state.issued[turn.group.cta] if how.unit != Unit.NONE else -1 if is_read_only else None
    conditions = tuple(turn.facts.conditions([offset, guard, instance or 0, *run.inputs.clusters[0]]))
    rank = turn.group.cta % run.inputs.cluster_size
    strength = (how.scope, how.size, how.proxy)
    entry = Logged(
        memory, t.add(offset, -base), turn.lanes, guard, rank, how.writes, strength, instance, conditions, shadowed
    )
    run.notes.logged.add(turn.node)
    logged = run.notes.log.setdefault(entry, {})
    for start, size in pieces:
        logged.setdefault((base + start, size), turn.node)
        if memory.origin in run.kernel.trusted:
            run.notes.loggers.setdefault((entry, (base + start, size), turn.node), []).append(turn.facts.conditions())
