"""Questions about a path, asked first of small inputs. Those cannot overflow, which spares the solver many cases."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress

from fenceproof.analyze import Precision
from fenceproof.analyze.precision import MODERATE_BITS, SUMMAND_BITS, Words
from fenceproof.machine.run import MOST_STEPS, Run
from fenceproof.machine.state.events import TooCoarse
from fenceproof.machine.state.inputs import MODERATE
from fenceproof.terms import algebra as t
from fenceproof.terms.blur import is_linear, opened
from fenceproof.terms.path import NoAnswer, Solver
from fenceproof.terms.rewrite import substitute, transform
from fenceproof.terms.term import (
    Atom,
    Term,
    Value,
    atom,
    atoms_in,
    is_approximate,
    is_finite,
    leaves_of,
    size_of,
    span,
    symbols_of,
)
from fenceproof.terms.wraps import is_signed_wrap, is_wrap, real_wraps

_SMALL, _LARGE = 1 << 16, 1296
SIZES_ARE_MODERATE = f"32-bit sizes that the kernel computes from free parameters lie within ±{MODERATE:,}"


def small_case(
    solver: Solver, conditions: Sequence[Value], quick: bool = False
) -> tuple[list[Value], dict[Atom, Value]] | None:
    """The conditions with small stand-ins for the inputs of a wide range, if some values of those meet them."""
    wide = [s for s in symbols_of(conditions) if s.op == "input" and s.low <= 1 and s.high > _SMALL**2 // 4]
    binding = {s: atom("input", (), max(s.low, 0), _SMALL, s.name) for s in wide}
    small = [substitute(condition, binding) for condition in conditions]
    try:
        return (small, binding) if wide and solver.example(small, precise=True, quick=quick) else None
    except NoAnswer:
        return None


def is_unusual(condition: Value) -> bool:
    """Whether it fails in the first CTA if all parameters are large. That one is the likeliest to run all the code."""
    wanted = {s: _LARGE if isinstance(s.name[0], int) else 0 for s in symbols_of([condition]) if s.op == "input"}
    return substitute(condition, {s: max(s.low, min(s.high, value)) for s, value in wanted.items()}) == 0


def overflowing_inputs(run: Run, condition: Value) -> set[Hashable]:
    """The free inputs whose largest values add cases to a condition, as those of `k` do to `(k + 63) / 64`."""
    free = (s for s in symbols_of([condition]) if run.keeps_to_small_inputs and run.inputs.may_overflow(s))
    narrowed = {s: run.inputs.narrowed(s) for s in free if s.name[0] != "cluster"}
    return {s.name for s, value in narrowed.items() if size_of(substitute(condition, {s: value})) < size_of(condition)}


def overflowing_lengths(run: Run) -> Precision:
    """Asks to narrow the words from which the lengths of summarized loops are computed."""
    words = set[Words]().union(*(overflowing_words(run, test) for test in run.blame.lengths))
    return Precision(moderate=words, summed=words)


def overflowing_words(run: Run, condition: Value) -> set[Words]:
    """The buffers whose words a condition compares, if it turns on the overflow of a signed sum."""
    words = {run.inputs.free_words(s) for s in symbols_of([condition]) if run.keeps_to_small_inputs}

    def is_sum(size: Value) -> bool:
        return isinstance(size, Term) and (size.const != 1 << 31 or [part.op for part, _ in size.parts] != ["loaded"])

    wraps = filter(is_signed_wrap, _atoms_beside_addresses(condition)) if words - {None} else ()
    return set(filter(None, words)) if any(is_sum(wrap.args[0]) for wrap in wraps) else set()


def _atoms_beside_addresses(value: Value) -> Iterator[Atom]:
    pending, seen = [value], set[Atom]()
    for term in pending:
        for part in {part for part, _ in term.parts} - seen if isinstance(term, Term) else ():
            seen.add(part)
            pending += () if part.op == "loaded" else part.args
            yield part


def _needs_endless_loop(solver: Solver, conditions: Sequence[Value]) -> bool:
    """Whether only the overflow of a loop that nothing bounds leads here."""
    laps = [s for s in symbols_of(conditions) if s.op == "local" and s.name[0] == "loop" and not is_finite(s.high)]
    few = [t.at_least(MOST_STEPS // 64, symbol.term) for symbol in laps]
    return bool(laps) and solver.example([*conditions, *few]) is None and solver.example(conditions) is not None


def _names_no_linear_term(part: Atom) -> bool:
    return part.op == "named" and not is_linear(part.args[0])


def _is_free(run: Run, symbol: Atom) -> bool:
    return run.inputs.may_overflow(symbol) or symbol.name in run.precision.moderate


def _counts_overflows(run: Run, part: Atom) -> bool:
    """Of a signed sum of inputs, some of them free."""
    if not (is_signed_wrap(part) and isinstance(size := part.args[0], Term)):
        return False
    is_free = all(s.op == "input" or (s.op == "loaded" and s.low < 0) for s in size.symbols) and any(
        s.op == "loaded" or _is_free(run, s) for s in size.symbols
    )
    return is_free and all(abs(f) < _SMALL or is_wrap(p) for p, f in size.parts)


def _without_overflow(run: Run, conditions: list[Value]) -> list[Value]:
    """As they are while the signed sums of free inputs in them stay moderate."""
    wraps = real_wraps(conditions)

    def leaf(part: Atom) -> Value | None:
        return part.term if part.op == "named" else 0 if part in wraps and _counts_overflows(run, part) else None

    return [transform(condition, lambda term: not term.parts, leaf) for condition in conditions]


def limits_that_overflow(run: Run) -> set[Hashable]:
    """The free inputs that the run has compared with a counter which may overflow on its way to them."""

    def counts_on(part: Atom) -> bool:
        terms = (term for term in part.args if isinstance(term, Term))
        wraps = (inner.term for term in terms for inner, factor in term.parts if not factor % (1 << 32))
        return any(symbol.op == "local" and symbol.name[0] == "loop" for symbol in symbols_of(wraps))

    tests = (test for test in run.blame.splits if any(map(counts_on, atoms_in([test]))))
    return {s.name for s in symbols_of(tests) if run.inputs.may_overflow(s) or run.inputs.is_free_and_wide(s)}


def smaller_summands(run: Run) -> Precision:
    """Asks to narrow the free inputs on whose sums the run has split, if those overflow even for moderate ones."""

    def overflows(part: Atom, bits: int) -> bool:
        free = (symbol for symbol in part.term.symbols if _is_free(run, symbol))
        return substitute(part.term, {symbol: run.inputs.narrowed(symbol, bits) for symbol in free}) != 0

    wraps = (part for part in atoms_in(run.blame.splits) if _counts_overflows(run, part))
    needless = (part for part in wraps if overflows(part, MODERATE_BITS) and not overflows(part, SUMMAND_BITS))
    summed = {symbol.name for part in needless for symbol in part.term.symbols if _is_free(run, symbol)}
    return (
        Precision(moderate=summed, summed=summed)
        if run.keeps_to_small_inputs and summed - run.precision.summed
        else Precision()
    )


def _is_refuted(solver: Solver, conditions: Sequence[Value]) -> bool:
    with suppress(NoAnswer):
        return solver.example(conditions, quick=True) is None
    return False


def _needs_huge_size(run: Run, conditions: Sequence[Value]) -> bool:
    """Whether only the overflow of a product of free inputs leads here. No range of those alone would rule it out."""
    sizes = [
        leaf.term
        for leaf in leaves_of(conditions)
        if leaf.op == "named" and leaf.high > MODERATE and any(map(run.inputs.may_overflow, leaf.symbols))
    ]
    moderate = [t.both(t.at_least(size, -MODERATE), t.at_least(MODERATE, size)) for size in sizes]
    return bool(sizes) and _is_refuted(run.solver, [*conditions, *moderate])


def _ask_for_moderate_inputs(run: Run, conditions: Sequence[Value]) -> None:
    free = [s for s in symbols_of(conditions) if run.inputs.may_overflow(s)]
    sizes = {symbol.term: span(run.inputs.narrowed(symbol)) for symbol in free}
    moderate = [t.both(t.at_least(value, low), t.at_least(high, value)) for value, (low, high) in sizes.items()]
    if free and run.solver.example([*conditions, *moderate]) is None and run.solver.example(conditions) is not None:
        raise TooCoarse(Precision(moderate={symbol.name for symbol in free}))


def is_plainly_impossible(solver: Solver, conditions: Sequence[Value]) -> bool:
    """With none of its named terms opened, with the linear ones, or with all; but never looking into a product."""
    depths = (lambda part: True, _names_no_linear_term, lambda part: part.op == "mul")
    return any(_is_refuted(solver, [opened(condition, keeps) for condition in conditions]) for keeps in depths)


def is_possible(run: Run, conditions: Sequence[Value]) -> bool:
    """Asks for a run with moderate inputs if only an overflow could lead here."""
    solver = run.solver
    try:
        if not run.precision.short_loops and _needs_endless_loop(solver, conditions):
            raise TooCoarse(Precision(short_loops=True))
        if not conditions or small_case(solver, conditions, quick=True):
            return True
        if is_plainly_impossible(solver, conditions):
            return False
        linear = [opened(condition, _names_no_linear_term) for condition in conditions]
        is_huge = run.keeps_to_small_inputs and _needs_huge_size(run, conditions)
        if run.keeps_to_small_inputs and not is_huge:
            _ask_for_moderate_inputs(run, conditions)
        if is_huge or _is_refuted(solver, _without_overflow(run, linear)):
            run.assume(SIZES_ARE_MODERATE)
            return False
        is_quick = run.blame.has_blurred and any(map(is_approximate, conditions))  # a sharper run will follow
        return solver.example(conditions, precise=True, quick=is_quick) is not None
    except NoAnswer:
        return True
