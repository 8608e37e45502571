"""Where the searches for a proof spent their steps, so that a time limit can name a line and a remedy."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from fenceproof.analyze.flow import Node
from fenceproof.errors import Undecided
from fenceproof.machine.state.inputs import Inputs
from fenceproof.results import Reason
from fenceproof.terms.term import Value, is_data, symbols_of

_REACHED = "the time limit was reached"
_MORE_TIME = "raise --timeout"
_ROUNDS_IN_A_CASE = 8  # each case brings rounds of its own, so fewer of them weigh as much
_FEW = 8  # steps, which explain no time limit
_MOST_NAMES = 3


class Effort:
    def __init__(self) -> None:
        self.rounds: Counter[Node] = Counter()  # by the head of a loop
        self.interleavings: Counter[Node] = Counter()
        self.work: Counter[Node] = Counter()  # where a search was, each time that it had done some steps
        self.obstacle: Undecided | None = None  # that the last search could not get past
        self._forks: Counter[Node] = Counter()
        self._conditions: dict[Node, tuple[Value, Inputs]] = {}

    def note_fork(self, node: Node, condition: Value, inputs: Inputs) -> None:
        self._forks[node] += 1
        self._conditions[node] = condition, inputs

    def at_time_limit(self) -> Reason:
        found = self.bottleneck() or next((_of_work(node) for node, _ in self.work.most_common(1)), None)
        return replace(found, cause=f"{_REACHED}; {found.cause}") if found else Reason(_REACHED, remedy=_MORE_TIME)

    def bottleneck(self) -> Reason | None:
        if self.obstacle:
            return Reason(self.obstacle.cause, self.obstacle.line, self.obstacle.remedy)
        kinds = (
            (self._forks, _ROUNDS_IN_A_CASE, self._of_forks),
            (self.interleavings, _ROUNDS_IN_A_CASE, _of_interleavings),
            (self.rounds, 1, _of_rounds),
        )
        counts, _, describe = max(kinds, key=lambda kind: kind[1] * max(kind[0].values(), default=0))
        for node, count in counts.most_common(1):
            cause, remedy = describe(node, count)
            return Reason(cause, node.instruction.line, remedy) if count >= _FEW else None
        return None

    def _of_forks(self, node: Node, count: int) -> tuple[str, str]:
        condition, inputs = self._conditions[node]
        cause = f"the search split {count:,} times here"
        if names := _parameters_in(condition, inputs):
            return f"{cause}, on parameter {', '.join(names)}", f"{_MORE_TIME}, or narrow the spec:\n{_ranges(names)}"
        if is_data(condition):
            return f"{cause}, on data", f"{_MORE_TIME}, or give the sizes that bound this loop small ranges in the spec"
        return cause, f"{_MORE_TIME}, or give the grid and the sizes small ranges in the spec"


def too_many_values(term: Value, inputs: Inputs, line: int | None) -> Undecided:
    cause = "an operand that decides synchronization or an address can take too many values"
    if names := _parameters_in(term, inputs):
        return Undecided(f"{cause}, by parameter {', '.join(names)}", line, f"narrow the spec:\n{_ranges(names)}")
    return Undecided(cause, line, "mask it in the kernel, or bound what it depends on in the spec")


def _parameters_in(value: Value, inputs: Inputs) -> list[str]:
    keys = {symbol.name for symbol in symbols_of([value])} - inputs.kernel.pointers
    return [field.name for field in inputs.fields.values() if field.key in keys][:_MOST_NAMES]


def _ranges(names: list[str]) -> str:
    return "\n".join(["[params]", *(f'"{name}" = {{ min = LOW, max = HIGH }}' for name in names)])


def _of_work(node: Node) -> Reason:
    remedy = f"{_MORE_TIME}, or give the sizes small ranges in the spec"
    return Reason("the steps around this one are slow to check", node.instruction.line, remedy)


def _of_interleavings(node: Node, count: int) -> tuple[str, str]:
    remedy = f"{_MORE_TIME}, or give a smaller grid in the spec:\n[launch]\ngrid = [2, 1, 1]"
    return f"{count:,} orders of this access among the others to its flag were followed", remedy


def _of_rounds(node: Node, count: int) -> tuple[str, str]:
    remedy = f"{_MORE_TIME}, give the loop's trip count a small range in the spec, or build with fewer stages"
    return f"this loop was followed through {count:,} states", remedy
