"""When shared memory may be used: after its CTA started, once it holds data, and not while it is an mbarrier."""

from __future__ import annotations

from functools import reduce
from operator import or_
from typing import NoReturn

from fenceproof.analyze import Precision
from fenceproof.analyze.flow import Node
from fenceproof.isa.effects import Unit
from fenceproof.machine import wording
from fenceproof.machine.memory import unwritten
from fenceproof.machine.memory.filling import is_filled_by_loops, note_store
from fenceproof.machine.memory.obligations import can_meet, leave_open, stays_open
from fenceproof.machine.memory.places import Place, require
from fenceproof.machine.memory.rows import note_rows
from fenceproof.machine.memory.writers import Wanted
from fenceproof.machine.naming import name_bytes, name_variable
from fenceproof.machine.state.events import Fault, TooCoarse, Violation
from fenceproof.machine.state.footprints import Token, unordered
from fenceproof.machine.state.guarded_writes import ExactStore
from fenceproof.machine.state.knowledge import LANE, PLAIN, WARP
from fenceproof.machine.sync.phases import retire
from fenceproof.machine.turn import Turn
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import members, restrict
from fenceproof.terms.term import Value, is_approximate

UNUSED = "unwritten-read-unused"
_WRITTEN = "the bytes that are read here have been written"
_NO_BARRIER = "the bytes of this access hold no mbarrier"
_NOT_STORED = "nothing that was read from unwritten bytes is stored here"


def check_peer_started(turn: Turn, token: Token) -> None:
    """Also notes the access, so that the peer is not found to exit before it."""
    run, peer = turn.run, token.region.owner
    if turn.state.order.unknown_to(run.tokens.marker(("started", peer)), token.lanes):
        turn.fail(
            "data-race",
            "a peer's shared memory is used before that CTA is known to have started",
            turn.event(wording.access(run, token, token.shape.lanes), token.shape.lanes),
            fix="synchronize the cluster before the first remote access",
        )
    if token.how.unit == Unit.NONE:
        marker = run.tokens.marker(("remote", token.bit), ("in", peer))
        run.met.marked[marker] = token
        turn.state.order.forget(marker, token.lanes)
        turn.state.order.add(marker, token.lanes)


def check_overwritten_barriers(turn: Turn, token: Token, inits: int) -> None:
    for init in turn.run.tokens.each(inits):
        key = (init.region.owner, init.low)
        if isinstance(key[0], int) and (key[0], key[1]) in turn.state.mbarriers:
            if not token.how.sure:
                if leave_open(turn, "data-race", _NO_BARRIER, [turn.node]):
                    continue
                raise TooCoarse(Precision(exact={turn.node}))
            retire(turn, key[0], key[1], token.lanes, wording.access(turn.run, token, token.shape.lanes))


def written_bytes(turn: Turn, cta: int) -> int:
    return turn.run.memo.written.sets[turn.state.written.get(cta, 0)]


def note_written(turn: Turn, token: Token) -> None:
    run, state, cta = turn.run, turn.state, token.region.owner
    if token.region.space != "shared" or not isinstance(cta, int):
        return
    note_rows(turn, token)
    if run.survey is not None:
        opcode, written = turn.node.instruction.opcode, run.survey.by_opcode
        written[opcode] = written.get(opcode, 0) | token.bytes_from(0)
    if token.how.sure:
        state.written[cta] = run.memo.written.after(state.written.get(cta, 0), token)
        return
    run.met.unsure_writes[token] = None
    if turn.vague_address:
        note_store(turn, token, *turn.vague_address)
        return
    # The sides of a branch may write the same bytes between them, each in the lanes that can come to it.
    sides = [other for other, _ in _guarded_writes(turn, token) if other.bits & token.bytes_from(other.low)]
    key = ExactStore(turn.node, token)
    state.maybe_written[key] = t.either(state.maybe_written.get(key, 0), restrict(turn.guard, turn.lanes))
    for side in dict.fromkeys((token, *sides[-1:])) if sides else ():
        if missing := run.memo.written.missing(state.written.get(cta, 0), side):
            covered = _written_under_guards(turn, side, missing) or 0
            if not turn.path_for(_WRITTEN).possible(t.negate(covered), side.shape.lanes, quick=True):
                state.written[cta] = run.memo.written.after(state.written.get(cta, 0), side)


def _guarded_writes(turn: Turn, near: Token) -> list[tuple[Token, Value]]:
    exact = ((key.token, guard) for key, guard in turn.state.maybe_written.items() if isinstance(key, ExactStore))
    near_by = ((write, guard) for write, guard in exact if write.low < near.high and near.low < write.high)
    return [(write, guard) for write, guard in near_by if write.region == near.region]


def check_initialized(turn: Turn, place: Place, token: Token) -> None:
    run, state, cta = turn.run, turn.state, token.region.owner
    if token.region.space != "shared" or not isinstance(cta, int):
        return
    missing = run.memo.written.missing(state.written.get(cta, 0), token)
    if run.survey is not None:
        run.survey.wanted |= missing
        return
    if not missing or "uninitialized" in run.launch.unchecked:
        return
    if run.inputs.sample and turn.node in run.kernel.searching_reads:
        return  # a search may look one past its data and ignore what it sees, which a try cannot tell
    unsure = [other for other in run.met.unsure_writes if other.bytes_from(0) & missing]
    rule = "" if missing & ~_skipped_bytes(turn, token, missing, unsure) else "read-of-skipped-cp-async"
    can_only_warn = bool(rule) and run.model.rulings[rule] != "error"
    if can_only_warn and turn.is_settled("uninitialized", rule):
        return
    if not token.how.sure and stays_open(turn, "uninitialized", [turn.node]):
        return
    covered = _written_under_guards(turn, token, missing)
    lacking = restrict(t.both(turn.guard, t.negate(covered or 0)), token.shape.lanes)
    if not turn.path_for(_WRITTEN).possible(lacking, _lanes_that_lack(turn, token, missing)):
        return
    if is_filled_by_loops(turn, token, missing):
        if token.how.sure:  # the stores are forgotten with this round
            state.written[cta] = run.memo.written.after(state.written.get(cta, 0), token)
        return
    if can_only_warn:
        turn.report(_uninitialized(turn, token, missing, rule))
        return
    vague = {node for other in (token, *unsure) if not other.how.sure for node in other.nodes}
    vague = vague if covered is None or is_approximate(lacking) else set()
    steers = any(map(turn.is_used, turn.node.writes)) or run.kernel.taint.steers(turn.node)
    needs_stain = steers and turn.node not in run.precision.stained
    is_shown = turn.node in run.precision.unwritten or not unsure  # else only a concrete run can tell that it happens
    if not rule and is_shown and not (needs_stain and vague) and _may_go_unused(turn, token):
        if needs_stain or turn.node not in run.precision.unwritten:
            reads = _like_reads(turn, turn.node) if needs_stain and run.precision.stained else {turn.node}
            run.wish(Precision(unwritten=reads, stained=reads if needs_stain else set()))
        else:
            _follow_value(turn, place, token, missing, lacking, vague)
    elif not leave_open(turn, "uninitialized", _WRITTEN, vague) and (
        covered is None or require(turn, covered, _WRITTEN, "uninitialized") is not None
    ):
        violation = _uninitialized(turn, token, missing, rule)
        if rule:
            turn.report(violation)
        else:
            _suspect(turn, violation)


def _skipped_bytes(turn: Turn, read: Token, missing: int, unsure: list[Token]) -> int:
    """Those that a `cp.async` may have been left out for."""
    met, deciders, cta = turn.run.met, turn.run.kernel.flow.deciders, turn.group.cta
    copies = (write for write in unsure if write.how.unit == Unit.CP_ASYNC and write.region == read.region)
    guarded = (copy for copy in copies if any(node.guard is not None or node.block in deciders for node in copy.nodes))
    is_bypassed = met.bypassed_copies[cta] & missing and turn.run.kernel.is_masked_unseen(turn.node)
    skipped = met.skipped_copies[cta] | (met.bypassed_copies[cta] if is_bypassed else 0)
    return reduce(or_, (copy.bytes_from(0) for copy in guarded), skipped)


def _follow_value(turn: Turn, place: Place, read: Token, missing: int, lacking: Value, vague: set[Node]) -> None:
    """The read is a fault only if its value comes to an outlet."""
    lanes, writes = _lanes_that_lack(turn, read, missing), _guarded_writes(turn, read)
    unwritten.note_read(turn, lanes)
    unwritten.stain_results(turn, place, lacking, lambda byte: t.negate(byte.are_written(missing, writes)), lanes)
    turn.run.met.unwritten[turn.node] = _uninitialized(turn, read, missing, ""), vague
    turn.report(_uninitialized(turn, read, missing, UNUSED))


def _like_reads(turn: Turn, read: Node) -> set[Node]:
    """Those of its form, as after unrolling. Each would else cost a run of its own."""

    def form(node: Node) -> tuple[str, bool]:
        return node.instruction.opcode, any(map(turn.is_used, node.writes))

    return {node for node in turn.run.program.slice.nodes if node.writes and form(node) == form(read)}


def _lanes_that_lack(turn: Turn, read: Token, missing: int) -> int:
    if turn.vague_address or read.how.any_lane or read.low < 0:
        return read.shape.lanes
    return sum({1 << owner for owner, start, size in read.pieces() if missing >> start & (1 << size) - 1})


def _suspect(turn: Turn, violation: Violation) -> None:
    if not turn.run.tracing:
        raise Fault(violation)
    turn.state.suspect = turn.state.suspect or violation


def _may_go_unused(turn: Turn, read: Token) -> bool:
    is_load = read.how.unit == Unit.NONE and bool(turn.node.writes) and not read.how.atomic
    return is_load and turn.run.model.rulings[UNUSED] != "error"


def check_outlet(turn: Turn) -> None:
    """A value that was read from unwritten bytes must not leave the cluster, whichever thread holds it by now."""
    run = turn.run
    unwritten.follow_prefetches(turn)
    for value in turn.state.unwritten:
        if turn.node in run.program.slice.outlets[value.read] and (stain := unwritten.held(turn, value)) != 0:
            blame_read(turn, value.read, stain)


def blame_read(turn: Turn, read: Node, stain: Value) -> None:
    """This step uses its value under that condition."""
    run, (violation, vague) = turn.run, turn.run.met.unwritten[read]
    if turn.state.suspect or not unwritten.may_be_stained(turn, stain):
        return
    if read not in run.precision.stained:
        raise TooCoarse(Precision(stained=run.precision.unwritten if run.precision.stained else {read}))
    if relays := run.met.relays - run.precision.stained:
        raise TooCoarse(Precision(stained=relays.union(*(_like_reads(turn, relay) for relay in relays))))
    if not leave_open(turn, "uninitialized", _NOT_STORED, vague) and require(turn, t.negate(stain)) is not None:
        run.notes.warnings.pop((UNUSED, read), None)
        _suspect(turn, violation)


def check_first_write(turn: Turn, token: Token, reads: bool) -> None:
    """Strong accesses do not race. So nothing else shows that a read can overtake the first write of its bytes."""
    run, cause, cta = turn.run, turn.state.cause, token.region.owner
    if token.region.space != "shared" or not isinstance(cta, int) or run.survey is not None:
        return
    if not reads:
        if token.bytes_from(0) & ~written_bytes(turn, cta):
            cause.add(run.tokens.marker(("first write", token.bit), "first write"), token.lanes)
        return
    if not run.tokens["first write"] & (pending := cause.tokens()):
        return
    rivals = run.tokens.conflicts(token) & run.tokens["write"] & run.tokens["generic"] & ~token.bit
    writes = list(run.tokens.each(rivals & pending))
    for first in writes:
        if not (marker := run.tokens.marker(("first write", first.bit), "first write")) & pending:
            continue
        informed = cause.known_to(marker)
        late = unordered(run.tokens.pairs(first, token), first.lanes, LANE, informed, False)
        if token.how.role == first.how.role == "volatile" and not run.kernel.spins.intersection(token.nodes):
            # Within a warp, that is an exchange of volatile data, which has its own report.
            late = unordered(late, first.lanes, WARP, 0, False)
        for fact in cause.facts:
            if fact.tokens & marker and fact.variant is PLAIN:
                late = unordered(late, fact.lanes, fact.own, fact.seen, False)
        if not late or not (first.how.sure or can_meet(turn, token, first, late)):
            continue
        early = reduce(or_, (readers for _, readers in late), 0)
        others = [(other, cause.known_to(other.bit)) for other in writes if other is not first and other.how.sure]
        for reader in members(early):
            own = _bytes_of(turn, first, reader) if first.how.sure else 0
            lacking = _bytes_of(turn, token, reader) & first.bytes_from(0) & ~own
            for other, knowers in others:
                lacking &= ~(other.bytes_from(0) if knowers >> reader & 1 else _bytes_of(turn, other, reader))
            if lacking:
                _fail_before_first_write(turn, token, first, 1 << reader - token.cta * run.width)


def _bytes_of(turn: Turn, token: Token, thread: int) -> int:
    shape = token.shape
    own = shape.owners == thread - token.cta * turn.run.width
    spans = zip(shape.starts[own].tolist(), shape.ends[own].tolist(), strict=True)
    return reduce(or_, ((1 << end - start) - 1 << token.base + start for start, end in spans), 0)


def _fail_before_first_write(turn: Turn, token: Token, first: Token, lanes: int) -> NoReturn:
    turn.fail(
        "uninitialized",
        f"{wording.actor(token)} can read {name_variable(turn.run, token)} before its first write",
        turn.event(wording.access(turn.run, token, lanes), lanes, token=token.bit),
        turn.earlier(-1, lambda event: event.token == first.bit),
        fix="put a barrier between the first write and this read",
        reverse=True,
    )


def _written_under_guards(turn: Turn, token: Token, missing: int) -> Value | None:
    """For each reading thread, the condition under which guarded writes gave it the bytes that it lacks."""
    shape, threads = token.shape, turn.run.threads
    writes = _guarded_writes(turn, token)
    if not writes or len(shape.owners) % shape.lanes.bit_count() or token.how.any_lane or turn.vague_address:
        return None
    result: Value = 1
    count = shape.lanes.bit_count()
    for pieces in shape.owners.argsort(kind="stable").reshape(count, -1).T:  # one of each reader
        starts, ends, readers = shape.starts[pieces] + token.base, shape.ends[pieces] + token.base, shape.owners[pieces]
        if len(set(readers.tolist())) != count:
            return None
        result = t.both(result, Wanted(threads, readers, starts, ends).are_written(missing, writes))
    return result


def _uninitialized(turn: Turn, token: Token, missing: int, rule: str) -> Violation:
    run, shape = turn.run, token.shape
    first = (missing & -missing).bit_length() - 1
    reader = int(shape.owners[(shape.starts <= first - token.base) & (first - token.base < shape.ends)][0])
    event = turn.event(wording.access(run, token, 1 << reader), 1 << reader, unit=token.how.unit)
    end = ((missing >> first) + 1 & ~(missing >> first)).bit_length() - 1 + first
    why = "their `cp.async` was predicated off" if rule not in ("", UNUSED) else "nothing has written them"
    note = f"{name_bytes(run, token.region, first, end)} hold no data: {why}"
    message = f"{wording.actor(token)} uses bytes of {name_variable(run, token)} that were never written"
    return Violation("uninitialized", message, (event,), (note,), "write these bytes first, or do not read them", rule)
