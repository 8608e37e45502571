"""Checks an access against the earlier ones to its bytes, and then adds it to them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import reduce
from operator import or_

from msgspec.structs import replace

from fenceproof.analyze import Precision
from fenceproof.isa.effects import TmemMma, Unit
from fenceproof.machine import wording
from fenceproof.machine.memory.cells import only_adds
from fenceproof.machine.memory.lifetimes import check_overwritten_barriers, check_peer_started
from fenceproof.machine.memory.obligations import can_meet, leave_open, note_terms, stays_open
from fenceproof.machine.memory.trusted import is_only_noted
from fenceproof.machine.state.events import Event, Fault, TooCoarse, Violation
from fenceproof.machine.state.footprints import How, Pairs, Region, Shape, Token, among, unordered
from fenceproof.machine.state.knowledge import AGES, LANE, PLAIN, WARP, Fact, Knowledge, whole_warps
from fenceproof.machine.sync.optional import follows_warp_barrier
from fenceproof.machine.turn import Turn
from fenceproof.terms.term import symbols_of

ASYNC = "async"  # a variant: a proxy fence has carried the access between the generic and the async proxy
FED_WGMMA = "fed a wgmma"
VIA_MBARRIER = "completed on an mbarrier"
ISSUED = "issued"
BEFORE_SYNC, AFTER_SYNC = "before_thread_sync", "after_thread_sync"
_IN_ORDER = (Unit.NONE, Unit.CP_ASYNC, Unit.WGMMA, Unit.TC_PIPE)  # a later access stands for an earlier one

# Whether the threads of a write that collide with an earlier one, or with each other (None), store the same values.
SameValues = Callable[[Token, Token | None, Pairs], bool]


def agrees_with_itself(new: Token, old: Token | None, pairs: Pairs) -> bool:
    """For an instruction whose colliding threads are known to write the same."""
    return old is None


def access_event(turn: Turn, token: Token, lanes: int | None = None, rival: Token | None = None) -> Event:
    lanes = token.shape.lanes if lanes is None else lanes
    return turn.event(wording.access(turn.run, token, lanes, rival), lanes, token=token.bit, unit=token.how.unit)


def earlier_access(turn: Turn, token: Token, threads: int, rival: Token | None = None) -> Event:
    lanes = threads >> token.cta * turn.run.width & token.shape.lanes
    text = wording.access(turn.run, token, lanes, rival)
    found = turn.earlier(threads, lambda event: event.token == token.bit)
    if found is not None:
        return replace(found, text=text)
    return Event(next(reversed(token.nodes)), token.cta, lanes, text, token.how.unit)


def _events(turn: Turn, new: Token, old: Token, pairs: Pairs) -> tuple[Event, Event]:
    earlier = later = 0
    for xs, ys in pairs:
        earlier, later = earlier | xs, later | ys
    if earlier & later:
        earlier, later = pairs[0][0] & -pairs[0][0], pairs[0][1]
        later = later & ~earlier or later
    return access_event(turn, new, later >> new.cta * turn.run.width, old), earlier_access(turn, old, earlier, new)


def _is_only_bounded(turn: Turn, kind: str, new: Token, old: Token | None, pairs: Pairs) -> bool:
    """Whether an alarm rests on a token that stands for more than happens. It is then refuted, or left open."""
    vague = {node for token in (new, old or new) if not token.how.sure for node in token.nodes}
    other = "those of other threads" if old is None else f"those of line {next(reversed(old.nodes)).instruction.line}"
    claim = f"the bytes of this access are not {other}"
    if (
        vague
        and not stays_open(turn, kind, vague)
        and can_meet(turn, new, old, pairs, even_ordered=kind == "proxy-race")
        and not leave_open(turn, kind, claim, vague)
    ):
        turn.undecided("cannot tell which bytes this access and an earlier one touch")
    return bool(vague)


def touch(
    turn: Turn,
    region: Region,
    shape: Shape,
    base: int,
    how: How,
    holder: int = 0,
    same_values: SameValues | None = None,
) -> Token:
    """An asynchronous access is in flight in its unit, or else known only to `holder`."""
    run, state = turn.run, turn.state
    if not how.sure:
        run.blame.bounded_by.setdefault(turn.node, set()).update(symbols_of([turn.guard, *(turn.vague_address or ())]))
    if not how.sure and turn.node in run.program.followed_accesses:
        how = how._replace(maker=turn.node)
    token = run.tokens.access(region, shape, base, how, turn.group.cta)
    token.nodes[turn.node] = None
    if turn.node in run.precision.elected:
        run.tokens.include(token, "elected")
    table = state.order if region.space == "tmem" else state.cause
    turn.cover("writes" if how.writes else "reads", token, how.unit)
    if run.survey is not None:
        return token  # it awaits no bytes, so it lacks the order that copies bring
    if region.space == "shared" and region.owner != turn.group.cta:
        check_peer_started(turn, token)
    if run.interest is not None:
        run.interest.of_access(token, run.cta_threads(region.owner) if isinstance(region.owner, int) else 0)
    conflicts = run.tokens.conflicts(token)
    replaces = how.writes and how.sure and not how.scope and turn.node not in run.precision.repeated
    if facts := [fact for fact in table.facts if fact.tokens & conflicts]:
        if conflicts & run.tokens["init"] and how.role != "init":
            check_overwritten_barriers(turn, token, conflicts & run.tokens["init"] & table.tokens())
        for fact in facts:
            if fact.variant is PLAIN and token.lanes & ~fact.seen:
                replaces &= _check_order(turn, token, fact, table, same_values)
        if run.precision.elected and how.writes:
            _note_elections(turn, token, facts)
        if region.space == "tmem":
            _check_thread_fences(turn, token, facts)
        else:
            _check_proxies(turn, token, facts)
        if replaces:
            table.forget(token.covers)
        if holder and how.sure and conflicts & ~(token.covers if replaces else 0):
            publish_under(turn, [token], token.lanes, holder)
    is_repeated = how.unit.name.startswith(("BULK", "TC")) and (region.space != "global" or shape.is_common)
    if how.writes and not how.scope and shape.collides and not is_repeated:
        _check_collision(turn, token, same_values)
    if not how.sure:
        note_terms(turn, token, table)
    if not (replaces and facts):
        table.forget(token.bit, token.lanes, derived_only=how.unit not in _IN_ORDER)
    if how.unit == Unit.NONE:
        table.add(token.bit, token.lanes, LANE)
    else:
        table.add(token.bit, token.lanes, 0, holder, 0 if holder and how.proxy != "tensormap" else how.unit * AGES)
    if run.tracing:
        state.trace = access_event(turn, token)
    state.changes += how.writes and not how.scope
    return token


def publish_under(turn: Turn, operations: list[Token], threads: int, holder: int) -> None:
    """What precedes asynchronous accesses at their own bytes also precedes their completion, but only there."""
    run, cause, published = turn.run, turn.state.cause, 0
    rivals = reduce(or_, (run.tokens.conflicts(operation) for operation in operations), 0)
    earlier, covered = list(run.tokens.each(rivals & cause.tokens())), dict[Region, int]()
    start = min((old.low for old in earlier), default=0)
    for operation in operations if earlier else ():
        covered[operation.region] = covered.get(operation.region, 0) | operation.bytes_from(start)
    for old in earlier:
        under = old.bits & covered[old.region] >> old.low - start
        if under == old.bits:
            published |= old.bit
        elif old.how.role == "init" or run.precision.divided.isdisjoint(old.nodes):
            run.partly_published |= old.bit
        else:
            inside, outside = run.tokens.divide(old, under)
            cause.rename({old.bit: inside.bit | outside.bit})
            published |= inside.bit
    if published:
        cause.flow(threads, holder, threads, only=published)


def _is_plain_atomic(token: Token) -> bool:
    return token.how.atomic and token.how.unit == Unit.NONE


def _check_order(turn: Turn, new: Token, fact: Fact, table: Knowledge, same_values: SameValues | None) -> bool:
    """Whether the fact's accesses all precede the new one. If not, and it returns, then they need not."""
    run, ordered = turn.run, True
    seen, lanes, own = fact.seen & new.lanes_or_warps, fact.lanes, fact.own
    for old in run.tokens.each(fact.tokens & new.conflicts):
        if turn.contested and new.cta == old.cta and _is_plain_atomic(new) and _is_plain_atomic(old):
            ordered = False  # which of their threads meet would tell nothing new
        elif pairs := unordered(among(run.tokens.pairs(old, new), lanes), lanes, own, seen, new.how.any_lane):
            if follows_warp_barrier(turn, old) and not (pairs := unordered(pairs, lanes, WARP, 0, False)):
                continue
            if _is_pipelined(turn, new, old, pairs, table) or _is_one_warp_in_step(turn, new, old, pairs):
                continue
            if not (
                _is_part_of_wgmma(turn, new, old, pairs)
                or _is_strong_pair(turn, new, old, pairs)
                or is_only_noted(turn, new, old, pairs)
                or _repeats_values(turn, new, old, pairs, same_values)
                or _is_only_bounded(turn, "data-race", new, old, pairs)
            ):
                if old.bit & run.partly_published and (whole := old.nodes.keys() - run.precision.divided):
                    raise TooCoarse(Precision(divided=whole))
                if (
                    run.kernel.has(TmemMma)
                    and not run.precision.commits
                    and run.model.rulings["commit-releases"] == "fine"
                ):
                    raise TooCoarse(Precision(commits=True))
                if _may_follow_election(turn, old) and (unfollowed := old.nodes.keys() - run.precision.elected):
                    raise TooCoarse(Precision(elected=unfollowed))
                raise Fault(wording.race(run, new, old, _events(turn, new, old, pairs), in_flight=bool(fact.flight)))
            ordered = False
    return ordered


def _is_one_warp_in_step(turn: Turn, new: Token, old: Token, pairs: Pairs) -> bool:
    """Whether the lanes of a warp make both accesses together, so that the second cannot overtake the first."""
    if turn.node.name != "stmatrix" and not new.how.role == old.how.role == "tile":
        return False
    if not all(whole_warps(xs | ys).bit_count() == 32 for xs, ys in pairs):
        return False
    return new.how.role == "tile" or (
        (load := old.how.maker) is not None
        and load.name == "ldmatrix"
        and turn.node in turn.run.kernel.taint.consumers(load)
        and not turn.stands_for_many  # the pair then also stands for this store and the next iteration's load
        and turn.run.allows("matrix-store-after-load")
    )


def _is_part_of_wgmma(turn: Turn, new: Token, old: Token, pairs: Pairs) -> bool:
    """A read whose results a `wgmma` has taken is done when that is, and one thread may know so for its warpgroup."""
    rule, run = "read-feeds-wgmma", turn.run
    if old.how.role != "feeds" or new.how.unit != Unit.BULK_WRITE or run.model.rulings[rule] == "error":
        return False
    if _crossed(pairs, old, new, turn.state.cause.facts, lambda variant: variant == FED_WGMMA):
        return False
    if not turn.is_settled("proxy-race", rule):
        violation = wording.race(run, new, old, _events(turn, new, old, pairs), in_flight=False)
        note = "only the `wgmma` that takes its results orders the read"
        turn.report(replace(violation, kind="proxy-race", notes=(note,), rule=rule))
    return True


def _may_follow_election(turn: Turn, old: Token) -> bool:
    kernel, is_read = turn.run.kernel, not old.how.writes and old.how.unit == Unit.NONE and old.region.space == "shared"
    return (
        is_read
        and turn.run.model.rulings["elected-lane-releases"] != "error"
        and any(kernel.flow.reaches(read.block, election.block) for election in kernel.elections for read in old.nodes)
    )


def _note_elections(turn: Turn, new: Token, facts: list[Fact]) -> None:
    """These reads raced with a write until `elect.sync` was taken to order them."""
    run, rule = turn.run, "elected-lane-releases"
    for old in run.tokens.each(reduce(or_, (fact.tokens for fact in facts)) & new.conflicts & run.tokens["elected"]):
        pairs = tuple((xs, ys) for xs, ys in run.tokens.pairs(old, new) if xs != ys)
        if pairs and not turn.is_settled("data-race", rule):
            violation = wording.race(run, new, old, _events(turn, new, old, pairs), in_flight=False)
            note, fix = (
                "only `elect.sync` lies between the read and its release",
                "run `bar.warp.sync` before the release",
            )
            turn.report(replace(violation, notes=(note,), fix=fix, rule=rule))


def _is_strong_pair(turn: Turn, new: Token, old: Token, pairs: Pairs) -> bool:
    run, a, b = turn.run, new.how, old.how
    if not (
        a.scope
        and b.scope
        and a.proxy == b.proxy
        and (a.size == b.size or 0 < a.width == b.width or (a.atomic and b.atomic and a.proxy == "generic"))
    ):
        return False
    if min(a.scope, b.scope) < run.distance(new.cta, old.cta) and not run.strengthened:
        return False
    if a.writes and b.writes:
        turn.contested |= a.size != b.size or not all(only_adds(run, node) for node in (turn.node, *old.nodes))
    if (a.valued or b.valued) and not run.precision.racy_values:
        raise TooCoarse(Precision(racy_values=True))
    exchanges = a.role == b.role == "volatile" and any(whole_warps(xs) & ys for xs, ys in pairs)
    spins = not run.kernel.spins.isdisjoint([*new.nodes, *old.nodes])
    if exchanges and not spins and not turn.is_settled("data-race", "volatile-lane-exchange"):
        turn.report(wording.volatile_exchange(run, new, _events(turn, new, old, pairs)))
    return True


def _repeats_values(turn: Turn, new: Token, old: Token | None, pairs: Pairs, same_values: SameValues | None) -> bool:
    plain = old is None or (
        new.how.writes and old.how.writes and old.how.unit == new.how.unit and not (new.how.scope or old.how.scope)
    )
    if not plain or same_values is None or turn.run.model.rulings["same-value-writes"] == "error":
        return False
    if turn.vague_address or turn.stands_for_many or (old is not None and not (old.how.sure and new.how.sure)):
        return False
    if not (same_values(new, old, pairs) and turn.run.allows("same-value-writes")):
        return False
    if old is not None and (replacing := old.nodes.keys() - turn.run.precision.repeated):
        turn.run.wish(Precision(repeated=replacing))
    return True


def _check_collision(turn: Turn, token: Token, same_values: SameValues | None) -> None:
    """Several threads of one instruction write the same bytes."""
    run = turn.run
    if token.how.role == "control" or (token.how.any_lane and not same_values):
        return
    pairs = unordered(run.tokens.pairs(token, token), token.lanes, LANE, 0, False)
    if is_only_noted(turn, token, token, pairs):
        return
    if not token.how.sure and (stays_open(turn, "data-race", token.nodes) or not can_meet(turn, token, None, pairs)):
        return
    if not _repeats_values(turn, token, None, pairs, same_values) and not _is_only_bounded(
        turn, "data-race", token, None, pairs
    ):
        xs, ys = pairs[0]
        events = tuple(access_event(turn, token, (lanes & -lanes) >> token.cta * run.width) for lanes in (ys, xs))
        raise Fault(wording.race(run, token, token, events, in_flight=False))


def _crossed(pairs: Pairs, old: Token, new: Token, facts: list[Fact], accepts: Callable[[Hashable], bool]) -> Pairs:
    """The pairs for which no accepted variant of the old access is known."""
    for fact in facts:
        if pairs and fact.tokens & old.bit and fact.variant is not PLAIN and accepts(fact.variant):
            pairs = unordered(pairs, fact.lanes, fact.own, fact.seen & new.lanes_or_warps, new.how.any_lane)
    return pairs


def _check_proxies(turn: Turn, new: Token, facts: list[Fact]) -> None:
    run, tokens = turn.run, turn.run.tokens
    if new.how.proxy == "generic":
        foreign = tokens[Unit.TC_PIPE]
    else:
        foreign = tokens["generic"] | (tokens["async"] if new.region.space == "global" else 0)
    needed: Hashable = ASYNC
    if new.how.proxy == "tensormap":
        needed = ("map acquired", new.cta, new.low)
    elif new.region.space == "global" and run.model.rulings["global-fence-in-other-cta"] != "fine":
        needed = (ASYNC, new.cta)
    elif new.region.space == "global" and any(old.cta != new.cta for old in tokens.each(new.conflicts & foreign)):
        run.allows("global-fence-in-other-cta")
    for fact in facts:
        if fact.variant is not PLAIN or not (open_tokens := fact.tokens & new.conflicts & foreign):
            continue
        for other in facts:
            if other.variant == needed and not (fact.lanes & ~other.lanes or new.lanes & ~other.seen):
                open_tokens &= ~other.tokens
        for old in tokens.each(open_tokens):
            if old.how.proxy == new.how.proxy and (old.cta == new.cta or (old.how.atomic and new.how.atomic)):
                continue
            if old.how.unit == Unit.TC_PIPE and run.allows("overwrite-after-tcgen05-read"):
                continue
            if pairs := _crossed(among(tokens.pairs(old, new), fact.lanes), old, new, facts, lambda v: v == needed):
                rule = _excuse(new, old, pairs, facts)
                if not turn.is_settled("proxy-race", rule) and _may_lack_fence(turn, new, old, pairs, rule):
                    turn.report(wording.proxy_race(run, new, old, _events(turn, new, old, pairs), rule))


def _may_lack_fence(turn: Turn, new: Token, old: Token, pairs: Pairs, rule: str) -> bool:
    """What would be only a warning is not worth an open claim."""
    if rule and turn.run.model.rulings[rule] == "warning":
        return (new.how.sure and old.how.sure) or can_meet(turn, new, old, pairs, even_ordered=True)
    return not _is_only_bounded(turn, "proxy-race", new, old, pairs)


def _excuse(new: Token, old: Token, pairs: Pairs, facts: list[Fact]) -> str:
    """The contested pattern that a missing proxy fence falls under, if any."""
    if old.how.unit == Unit.TC_PIPE:
        return "overwrite-after-tcgen05-read"
    if old.how.proxy == new.how.proxy:
        return "async-to-async-across-ctas"
    if new.how.writes and old.how.role in ("init", "control"):
        return "copy-over-control-slot"
    if old.how.unit == Unit.CP_ASYNC and new.how.unit in (Unit.WGMMA, Unit.TC_PIPE):
        return "" if _crossed(pairs, old, new, facts, lambda v: v == VIA_MBARRIER) else "cp-async-mbarrier-unfenced"
    if old.how.writes or new.how.unit != Unit.BULK_WRITE:
        return ""
    if not _crossed(pairs, old, new, facts, lambda v: v == FED_WGMMA):
        return "read-feeds-wgmma"
    met = _crossed(pairs, old, new, facts, lambda v: isinstance(v, tuple) and v[0] == "met" and not v[1] & new.lanes)
    return "" if met else "readers-met-before-release"


def _is_pipelined(turn: Turn, new: Token, old: Token, pairs: Pairs, table: Knowledge) -> bool:
    """Whether the tensor core runs two operations on tensor memory in the order of their issue."""
    if not (new.how.unit == old.how.unit == Unit.TC_PIPE) or _crossed(
        pairs, old, new, table.facts, lambda v: v == ISSUED
    ):
        return False
    same_accumulator = old.how.writes and new.how.writes and (old.how.role, old.low) == (new.how.role, new.low)
    listed = new.how.role != "cp" and (old.how.role == "cp" or same_accumulator)
    return listed or (old.lanes == new.lanes and turn.run.allows("tcgen05-issue-order"))


def _check_thread_fences(turn: Turn, new: Token, facts: list[Fact]) -> None:
    """Operations on tensor memory by different threads need a `tcgen05.fence` on each side of their synchronization."""
    run = turn.run
    for fact in facts:
        for old in run.tokens.each(fact.tokens & new.conflicts) if fact.variant is PLAIN else ():
            if old.how.unit == Unit.NONE or (
                old.lanes == new.lanes and (old.how.unit != Unit.TC_PIPE or new.how.unit == Unit.TC_PIPE)
            ):
                continue
            if run.allows("tcgen05-fence-missing"):
                return
            pairs = among(run.tokens.pairs(old, new), fact.lanes)
            if old.how.unit != Unit.TC_PIPE:
                pairs = unordered(pairs, fact.lanes, LANE, 0, True)
            if pairs := _crossed(pairs, old, new, facts, lambda v: v == AFTER_SYNC):
                message = "two threads' tcgen05 operations on the same tensor memory have no tcgen05.fence between them"
                fix = "put `tcgen05.fence::before_thread_sync` before the barrier, and `::after_thread_sync` after it"
                turn.report(
                    Violation(
                        "data-race", message, _events(turn, new, old, pairs), fix=fix, rule="tcgen05-fence-missing"
                    )
                )
