"""The bytes of a register on which an instruction's effect depends, such as the half that it unpacks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from fenceproof.analyze.flow import Flow, Node
from fenceproof.isa.effects import Access, Compute, Slot
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Value, atom, symbols_of

_DEEPEST = 2  # instructions behind it that are asked what they need


def needed_bytes(
    flow: Flow, readers: Mapping[Slot, Sequence[Node]], node: Node, slot: Slot, results: Iterable[Slot], depth: int = 0
) -> set[int]:
    """For some of its results."""
    effect, places = node.effect, range(flow.slots.bits(slot) // 8)
    if isinstance(effect, Access) and slot in effect.values and slot not in node.reads:
        return set(places[: effect.element])
    if not (isinstance(effect, Compute) and effect.exact and slot in effect.inputs) or depth > _DEEPEST:
        return set(places)

    def operand(source: Slot) -> Value:
        if source == slot:
            return t.total([t.scale(atom("local", (), 0, 255, ("byte", place)), 256**place) for place in places])
        known = flow.constant(source)
        return atom("local", (), 0, (1 << flow.slots.bits(source)) - 1, ("any", source)) if known is None else known

    computed, wanted = effect.function(*map(operand, effect.inputs)), list[Value]()
    values = dict(zip(effect.results, computed if isinstance(computed, tuple) else (computed,), strict=True))
    for result in filter(None, results):
        if flow.slots.bits(result) <= 8:
            wanted.append(values[result])
            continue
        later = (needed_bytes(flow, readers, user, result, user.writes, depth + 1) for user in readers.get(result, ()))
        wanted += (t.mod(t.div(values[result], 256**place), 256) for place in set[int]().union(*later))
    return {symbol.name[1] for symbol in symbols_of(wanted) if symbol.name[0] == "byte"}
