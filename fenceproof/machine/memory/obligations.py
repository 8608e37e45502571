"""Checks that the abstraction cannot decide. The search notes them and goes on, so that they hide nothing else."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import combinations
from operator import or_

from fenceproof.analyze import Precision
from fenceproof.analyze.flow import Node
from fenceproof.machine.state.footprints import Pairs, Token, among, own_bytes, unordered
from fenceproof.machine.state.knowledge import PLAIN, Knowledge
from fenceproof.machine.state.notes import Obligation
from fenceproof.machine.state.tables import Terms
from fenceproof.machine.turn import Turn, number_of
from fenceproof.terms import algebra as t
from fenceproof.terms.counts import has_counts
from fenceproof.terms.rankings import Ranking, rankings
from fenceproof.terms.rewrite import at_thread, members, restrict, substitute
from fenceproof.terms.term import Term, Value, atom, symbols_of
from fenceproof.terms.threads import AnyThread
from fenceproof.terms.tickets import Ticket, is_ticket

_MOST_PAIRS = 64  # of sets of threads; beyond that, any two threads are compared


def leave_open(turn: Turn, kind: str, claim: str, vague: Iterable[Node]) -> bool:
    """False if the accesses are as exact as they can be, so that the alarm stands."""
    run, blamed = turn.run, frozenset(vague) - turn.run.precision.exact
    if run.launch.excuses(kind, turn.node.instruction) and not run.tracing:
        run.notes.accepted[kind, turn.node] = claim
    elif blamed and not run.tracing:
        if run.blame.could_count:  # all that follows would be checked in vain
            run.wish(run.blame.wishes | Precision(counts=not run.precision.counts))
        known = run.notes.open.get((kind, turn.node))
        run.notes.open[kind, turn.node] = Obligation(
            known.claim if known else claim, blamed | (known.blamed if known else blamed)
        )
    else:
        return False
    return True


def stays_open(turn: Turn, kind: str, vague: Iterable[Node]) -> bool:
    """Whether the claim is open or accepted already, so that no query could change what is said of it."""
    run, key = turn.run, (kind, turn.node)
    blamed, known = frozenset(vague) - run.precision.exact, run.notes.open.get(key)
    if known and blamed:
        run.notes.open[key] = known._replace(blamed=known.blamed | blamed)
    is_in_vain = bool(blamed and run.notes.open and run.blame.needs)  # the search will start again
    return key in run.notes.accepted or bool(known and blamed) or is_in_vain


def note_terms(turn: Turn, token: Token, table: Knowledge) -> None:
    """Keeps them for this round, in which their symbols mean what they do now."""
    recent, terms = turn.state.recent, _in_any_iteration(turn, _terms_of(turn, token))
    known = tuple(fact for fact in table.facts if fact.tokens & token.bit and fact.variant is PLAIN)
    needs_no_fence = turn.run.program.has_one_proxy or (token.how.proxy, token.region.space) == ("async", "shared")
    is_settled = needs_no_fence and not any(turn.state.live & ~fact.seen for fact in known)
    if is_settled or not known:
        recent[token.bit] = ()
    elif token.bit not in recent:
        earlier = _last_rounds(turn, token) or [Terms(1, None, 0)]
        recent[token.bit] = tuple(each._replace(known=known) for each in earlier)
    recent[token.bit] += (terms,)


def _last_rounds(turn: Turn, token: Token) -> list[Terms]:
    """Empty if the terms of its earlier rounds are not known."""
    if (rows := turn.state.listed.get(token.bit)) and (count := turn.state.rows.get(rows)) is not None:
        row = atom("local", (), 0, token.high, ("any", "row"))
        return [Terms(t.less(row, count), t.add(rows.first, t.scale(row, rows.stride)), rows.size)]
    found = ((key, shift) for key, shift in turn.state.shifts.items() if key.token is token)
    shifted = [Terms(1, t.add(key.address, shift), key.size) for key, shift in found]
    return shifted or list(turn.state.earlier.get(token.bit, ()))


def _in_any_iteration(turn: Turn, terms: Terms) -> Terms:
    """With symbols of their own, where a pass stands for many iterations."""
    if not turn.stands_for_many:
        return terms
    first = turn.values[turn.run.program.counts[turn.summarized_loops[0]] + 1]
    assert isinstance(first, int)
    made = (s for s in symbols_of(filter(None, terms[:2])) if s.op == "local" and number_of(s) >= first)
    twins = {symbol: atom("local", (), symbol.low, symbol.high, ("any", symbol.name)) for symbol in made}
    return Terms(substitute(terms.guard, twins), terms.address and substitute(terms.address, twins), terms.size)


def _shares_iterations(turn: Turn) -> bool:
    """Whether a pass gives several lanes one iteration, although nothing keeps their accesses in step."""
    return any(turn.run.program.summaries[loop].runs_ahead for loop in turn.summarized_loops)


def _is_ordered(earlier: Terms, pairs: Pairs) -> bool:
    left = (unordered(among(pairs, f.lanes), f.lanes, f.own, f.seen, False) for f in earlier.known)
    return bool(earlier.known) and not any(left)


def _terms_of(turn: Turn, token: Token) -> Terms:
    address, size = turn.vague_address or (None, 0)
    return Terms(turn.guard, address if token.region.space == "shared" else None, size)


def _keep_to_own_ranks(turn: Turn, lanes: int, *accesses: Terms) -> bool:
    """Whether each thread has a stretch of its own. That takes questions about one thread, which all pairs share."""
    guessed = rankings(accesses[0].address or 0, lanes, turn.run.threads)
    stretches = [ranking.moved(turn.run.memo.rankings.setdefault(ranking, far)) for ranking, far in guessed.items()]
    path, order = turn.path_for("each thread keeps to its own ranks"), members(lanes)

    def holds(claim: Value) -> bool:
        return not path.possible(t.negate(claim), lanes)

    def is_before(a: Ranking, b: Ranking) -> bool:
        return holds(t.at_least(at_thread(b.start, order[0]), at_thread(a.end, order[-1])))

    def is_inside(access: Terms, address: Value) -> bool:
        inside = (t.both(t.at_least(address, a), t.at_least(b, t.add(address, access.size))) for a, b in stretches)
        return holds(reduce(t.either, inside, t.negate(access.guard)))

    return (
        all(holds(t.at_least(end, start)) for start, end in stretches)
        and all(is_before(a, b) or is_before(b, a) for a, b in combinations(stretches, 2))
        and all(access.address is not None and is_inside(access, access.address) for access in accesses)
    )


def _ticket_place(turn: Turn, access: Terms, lanes: int) -> tuple[Value, ...] | None:
    """The counter, start and spacing of a list, if each thread keeps to the place of a ticket that it has drawn."""
    if not isinstance(address := access.address, Term):
        return None
    part, spacing = next(((part, factor) for part, factor in address.parts if is_ticket(part)), (None, 0))
    if part is None or spacing < access.size:
        return None
    ticket = Ticket.of(part)
    if restrict(t.sub(ticket.thread, turn.run.thread_ids), lanes) != 0:
        return None
    is_own = t.both(t.at_least(ticket.size, 1), t.equal(address, t.add(t.scale(part.term, spacing), address.const)))
    may_stray = turn.path_for("each thread keeps to its ticket").possible(t.both(access.guard, t.negate(is_own)), lanes)
    return None if may_stray else (ticket.counter, ticket.end, address.const, spacing)


def _overlap(address: Value, size: int, other: Value, other_size: int) -> list[Value]:
    gap = t.sub(address, other)
    return [t.less(gap, other_size), t.less(-size, gap)]


def _reaches(turn: Turn, address: Value, size: int, other: Token, maker: AnyThread) -> list[Value]:
    if own := own_bytes(other.shape, other.base, turn.run.threads):
        return _overlap(address, size, maker.value(own[0]), own[1])
    return _overlap(address, size, other.low, other.high - other.low)


def can_meet(turn: Turn, new: Token, old: Token | None, pairs: Pairs, even_ordered: bool = False) -> bool:
    """One question about two unknown threads. `old` is None for those of one instruction."""
    mine = _terms_of(turn, new)
    earlier: Sequence[Terms] = [_in_any_iteration(turn, mine) if _shares_iterations(turn) else mine]
    if old is not None:
        earlier = [Terms(1, None, 0)] if old.how.sure else turn.state.recent.get(old.bit) or _last_rounds(turn, old)
    if not earlier or (old is not None and old.cta != new.cta):
        return True
    shift = new.cta * turn.run.width
    x = AnyThread(reduce(or_, (xs for xs, _ in pairs)) >> shift, "earlier")
    is_one = all(xs == ys and xs.bit_count() == 1 for xs, ys in pairs)
    y = x if is_one else AnyThread(reduce(or_, (ys for _, ys in pairs)) >> shift, "later")
    paired: Value = 1 if is_one or len(pairs) > _MOST_PAIRS else 0
    for xs, ys in pairs if not paired else ():
        paired = t.either(paired, t.both(x.is_in(xs >> shift), y.is_in(ys >> shift)))
    common = [paired, x.is_member, y.is_member, y.value(mine.guard)]
    are_others = old is None or not any(xs & ys for xs, ys in pairs)
    common += [t.negate(t.equal(x.index, y.index))] if are_others else []
    is_ranked = are_others and (old or new).lanes == new.lanes and has_counts(mine.address or 0)
    place = _ticket_place(turn, mine, new.shape.lanes) if are_others else None
    for theirs in (terms for terms in earlier if even_ordered or not _is_ordered(terms, pairs)):
        if place and place == _ticket_place(turn, theirs, (old or new).shape.lanes):
            continue
        if is_ranked and _keep_to_own_ranks(turn, new.shape.lanes, mine, theirs):
            continue
        conditions = [*common, x.value(theirs.guard)]
        if mine.address is not None and theirs.address is not None:
            conditions += _overlap(y.value(mine.address), mine.size, x.value(theirs.address), theirs.size)
        elif old is not None and mine.address is not None:
            conditions += _reaches(turn, y.value(mine.address), mine.size, old, x)
        elif theirs.address is not None:
            conditions += _reaches(turn, x.value(theirs.address), theirs.size, new, y)
        if turn.path_for("no other thread touches these bytes").possible_together(conditions):
            return True
    return False
