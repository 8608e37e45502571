"""Lets go of data at the end of a round, so that paths which differ only in the data that they saw become one."""

from __future__ import annotations

from collections.abc import Hashable

from fenceproof.isa.effects import Unit
from fenceproof.machine.run import Run
from fenceproof.machine.state.guarded_writes import Rows, unchanged_by
from fenceproof.machine.state.knowledge import Knowledge
from fenceproof.machine.state.tables import Shifted, State, Terms
from fenceproof.machine.turn import number_of
from fenceproof.prove.induction.snapshots import Mark, is_stage
from fenceproof.terms import algebra as t
from fenceproof.terms.blur import agreeing_threads
from fenceproof.terms.rewrite import restrict, substitute
from fenceproof.terms.term import (
    BLURRED,
    Atom,
    Term,
    Value,
    atom,
    concrete_part,
    is_approximate,
    is_data,
    is_varying,
    leaves_of,
    symbolic_part,
    symbols_of,
)
from fenceproof.terms.turns import turns_in

_MOST_VERSIONS = 12  # of one access's terms


def reduce_parities(run: Run, state: State) -> None:
    """A parity may have begun as a quotient, of which all else has been used up by now."""
    for group in state.groups:
        for slot in run.program.split_live(group.pc)[0]:
            value = group.values[slot]
            if not (t.is_truth(value) or turns_in(value)) and run.program.is_parity(group.pc, slot):
                group.values[slot] = t.mod(value, 2)


def forget_settled_accesses(run: Run, state: State) -> None:
    """With no other proxy to cross to, an access that all know of can race with nothing."""
    state.cause.compact(run.everyone(state), ~run.tokens["shared"])


def forget_guarded_writes(run: Run, state: State) -> None:
    """Those before a loop tell its states apart, so they are kept only to close a claim."""
    if state.maybe_written:
        heads = (run.program.steps[group.pc].node.block for group in state.groups if group.resting)
        repeated = {loop for head in heads for loop in head.loops[-1:]}
        keeps = run.precision.unblurred and run.program.has_one_proxy
        kept = unchanged_by(state.maybe_written, repeated) if keeps else {}
        state.maybe_written = {write: guard for write, guard in kept.items() if _is_among_few(run, write, guard)}


def _is_among_few(run: Run, access: Hashable, terms: Hashable) -> bool:
    """With new terms in each round, no key would come again."""
    seen = run.met.kept_terms.setdefault(access, set())
    if len(seen) < _MOST_VERSIONS:
        seen.add(terms)
    return terms in seen


def forget_few_rows(run: Run, state: State) -> None:
    """Once their loop has ended, a known number of them adds nothing to the bytes that hold data."""
    running = {loop for group in state.groups for loop in run.program.steps[group.pc].node.block.loops}
    for rows, count in list(state.rows.items()):
        if rows.is_copied:
            is_between_pieces = state.repeats > 0 and running <= run.program.outer_loops
            if is_between_pieces and not _is_awaited(run, state, rows):
                del state.rows[rows]
        elif isinstance(count, int) and running.isdisjoint(rows.node.block.loops[-1:]):
            del state.rows[rows]
        elif state.repeats > 0 and running.isdisjoint(rows.node.block.loops[-1:]) and rows not in state.listed.values():
            state.rows[rows._replace(is_over=True)] = state.rows.pop(rows)
    pending = state.cause.tokens()
    state.listed = {bit: rows for bit, rows in state.listed.items() if bit & pending and rows in state.rows}


def _is_awaited(run: Run, state: State, rows: Rows) -> bool:
    unknown = Knowledge([fact for fact in state.cause.facts if not state.live & fact.seen]).tokens()
    return any(rows.node in token.nodes for token in run.tokens.each(unknown & run.tokens[Unit.BULK_WRITE]))


def keep_pending_terms(run: Run, state: State) -> None:
    """The next iteration may begin before all know of an inexact access, so its address is not forgotten."""
    pending = Knowledge([fact for fact in state.cause.facts if state.live & ~fact.seen]).tokens()
    repeated = sum(state.recent)
    kept = {key: shift for key, shift in state.shifts.items() if key.token.bit & pending & ~repeated}
    for token in run.tokens.each(pending & repeated) if run.blame.has_widened_index else ():
        (_, address, size, _), *others = state.recent[token.bit]
        if address is None or others or run.program.array_accesses.isdisjoint(token.nodes):
            continue
        if not (is_varying(shift := symbolic_part(address)) or is_approximate(shift)):
            kept[Shifted(token, concrete_part(address), size)] = shift
    state.shifts = kept
    if run.precision.unblurred and (run.program.is_synchronous or run.kernel.has_ragged_copies):
        pending &= ~sum({key.token.bit for key in kept} | state.listed.keys())
        found = ((bit, terms) for bit, terms in (state.earlier | state.recent).items() if bit & pending)
        renamed = ((bit, tuple(dict.fromkeys(map(_of_any_round, terms)))) for bit, terms in found)
        state.earlier = {bit: terms for bit, terms in renamed if _is_among_few(run, bit, terms)}


def _of_any_round(terms: Terms) -> Terms:
    """Only the inputs keep their meaning."""
    made = [s for s in symbols_of([terms.guard, terms.address or 0]) if s.op == "local"]
    made.sort(key=lambda symbol: (number_of(symbol), str(symbol.name)))
    twins = {symbol: atom("local", (), symbol.low, symbol.high, ("earlier", k)) for k, symbol in enumerate(made)}
    return Terms(substitute(terms.guard, twins), terms.address and substitute(terms.address, twins), terms.size)


def forget_data(run: Run, state: State, last: Mark | None) -> bool:
    """Whether the state now stands for more than it did."""
    is_alone = len(state.groups) == 1 and not state.groups[0].folds
    is_alone &= not state.mbarriers or state.live == run.full  # a role that has exited may have filled stages ahead
    is_coarsest = run.patience == 1
    if not is_coarsest and len({group.pc for group in state.groups}) > 1:
        return False  # a role that lags may yet ask about the same data
    starts_afresh = is_alone and state.repeats > 0
    changed, facts = is_alone and is_coarsest and _rename_results(run, state, starts_afresh), state.facts
    if not (last or starts_afresh) or not (new := [form for form in {**facts.ranges, **facts.holes} if is_data(form)]):
        return changed
    live = leaves_of(value for _, value in state.cells.values()) | leaves_of(state.array_numbers)
    for group in state.groups:
        live |= leaves_of(group.values[slot] for slot in run.program.live(group.pc))
    outer = last.outermost_leaves if last and not starts_afresh else set()
    if dead := {leaf for leaf in leaves_of(new) - live - outer if is_data(leaf.term)}:
        facts.drop(lambda form: not dead.isdisjoint(form.leaves), thoroughly=True)
    return changed or bool(dead)


def _rename_results(run: Run, state: State, counters_too: bool) -> bool:
    """With no other role to agree with, what was not computed needs no history. Equal values stay equal.

    Nor does an outer loop's count of its pieces of work. Else each order in which their cases can come would be a path.
    """
    (group,), names, program = state.groups, dict[tuple[Value, int], Value](), run.program
    counters = program.work_counters(group.pc) if counters_too else ()
    for slot in program.live(group.pc):
        value = restrict(group.values[slot], group.mask)
        if (
            isinstance(value, Term)
            and (_has_history(value) or (slot in counters and not value.varying))
            and slot not in (program.guard, program.presence)
            and slot not in program.stage_counts
            and not (slot in program.few_valued and is_stage(value, program.bits(slot)))
            and not run.kernel.origins.may_be_pointer(slot)
        ):
            if (held := (value, program.bits(slot))) not in names:
                state.symbols += 1
                names[held] = unknown_like(*held, state.symbols)
            group.values[slot] = names[held]
    return bool(names)


def _has_history(value: Term) -> bool:
    def is_plain(part: Atom) -> bool:
        return part.op == "local" or (part.op == "opaque" and len(part.args) == 2 and part.name[0] != BLURRED)

    return is_approximate(value) and not (len(value.parts) == 1 and is_plain(value.parts[0][0]))


def unknown_like(value: Value, bits: int, number: int) -> Value:
    """Any value on which the same threads agree, or from which they keep the same distances."""
    if bits > 1 and isinstance(value, Term) and value.lanes and not is_varying(symbolic_part(value)):
        return t.add(concrete_part(value), unknown_like(0, bits, number))
    low, high = (0, 1) if bits == 1 else (-(1 << bits - 1), (1 << bits - 1) - 1)
    if not is_varying(value):
        return atom("local", (), low, high, (number, BLURRED))
    seed = atom("local", (), 0, 1 << 64, (number, BLURRED))
    return atom("opaque", (seed, agreeing_threads(value)), low, high, ("a value of an earlier round", bits))
