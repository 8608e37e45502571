"""What atomic adds to one counter give: stretches of numbers that do not overlap, in an order that nobody knows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import NamedTuple

from fenceproof.terms import algebra as t
from fenceproof.terms.term import TICKET, Atom, Value, atom, span, symbols_of


class Ticket(NamedTuple):
    counter: int  # each time that it is set or read, it counts as another
    draw: int
    thread: Value
    size: Value  # what the thread has added. 0 if it drew none
    start: Value  # of the counter
    end: Value

    @staticmethod
    def of(part: Atom) -> Ticket:
        return Ticket(part.name[1], part.name[2], *part.args)

    @property
    def term(self) -> Value:
        return atom("opaque", self[2:], span(self.start)[0], span(self.end)[1], (TICKET, self.counter, self.draw))


def is_ticket(part: Atom) -> bool:
    return part.op == "opaque" and part.name[0] == TICKET


def ticket_lemmas(conditions: Iterable[Value]) -> Iterator[Value]:
    parts = sorted(filter(is_ticket, symbols_of(conditions)), key=lambda part: part.index)
    tickets = [(part.term, Ticket.of(part)) for part in parts]
    for number, ticket in tickets:
        yield t.both(t.at_least(number, ticket.start), t.at_least(ticket.end, t.add(number, ticket.size)))
    for (x, a), (y, b) in combinations(tickets, 2):
        if a.counter == b.counter:
            are_apart = t.either(t.at_least(y, t.add(x, a.size)), t.at_least(x, t.add(y, b.size)))
            yield t.either(t.both(int(a.draw == b.draw), t.equal(a.thread, b.thread)), are_apart)
