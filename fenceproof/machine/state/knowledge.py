"""Who has seen what: vector clocks turned inside out, so that equal states have equal facts.

A *token* names an access or an event. A fact says that the instances of some tokens made by some threads are
known to a set of *holders*: threads, barrier phases, or the fenced past of a thread. Sets are bits of integers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache, reduce
from itertools import combinations
from operator import or_
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from fenceproof.isa.effects import Unit
from fenceproof.isa.warp import warps_of

if TYPE_CHECKING:
    from fenceproof.machine.state.interest import Interest

EVERYONE = -1  # as `seen`: no later step can tell who learnt it when

# Bits of `own`: what each thread knows of its own instance without having been told.
LANE = 1
WARP = 2  # and of the instances of its warp
FENCED = 4  # shifted by a scope: it has run a releasing fence of that scope since

PLAIN = None  # as `variant`: the access itself. Other variants say that it has crossed some fence.
AGES = 64  # `flight` is the unit times this, plus the number of commits since the issue


class Fact(Struct, frozen=True, gc=False):
    seen: int  # the holders that know it
    lanes: int  # the threads whose instances it is about
    own: int
    variant: Hashable
    flight: int
    tokens: int

    def of(self, tokens: int) -> Fact:
        """The same, said of other tokens."""
        return Fact(self.seen, self.lanes, self.own, self.variant, self.flight, tokens)

    def for_lanes(self, lanes: int, seen: int | None = None) -> Fact:
        """The same, said of other threads, and perhaps to other holders."""
        return Fact(self.seen if seen is None else seen, lanes, self.own, self.variant, self.flight, self.tokens)


@lru_cache(maxsize=1 << 14)
def whole_warps(threads: int) -> int:
    return sum(0xFFFFFFFF << ((warp & -warp).bit_length() - 1) // 32 * 32 for warp in warps_of(threads))


def knowers(fact: Fact) -> int:
    """The threads that know all of a fact."""
    seen, lanes, own = fact.seen, fact.lanes, fact.own
    if own & WARP and (warp := whole_warps(lanes)) == whole_warps(lanes & -lanes):
        return seen | warp
    return seen | lanes if own and not lanes & (lanes - 1) else seen


def about(facts: list[Fact], tokens: int) -> list[Fact]:
    """What the facts say of `tokens`."""
    return [f if chosen == f.tokens else f.of(chosen) for f in facts if (chosen := f.tokens & tokens)]


class Knowledge:
    __slots__ = ("facts",)

    def __init__(self, facts: list[Fact] | None = None) -> None:
        self.facts: list[Fact] = facts or []

    def copy(self) -> Knowledge:
        return Knowledge(self.facts.copy())

    def add(
        self, tokens: int, lanes: int, own: int = LANE, seen: int = 0, flight: int = 0, variant: Hashable = PLAIN
    ) -> None:
        if own == LANE and not lanes & (lanes - 1):
            own, seen = 0, seen | lanes
        facts = self.facts
        fact = Fact(seen, lanes, own, variant, flight, tokens)
        if facts and facts[-1].lanes == lanes and facts[-1].of(tokens) == fact:
            fact = fact.of(tokens | facts.pop().tokens)
        facts.append(fact)

    def tokens(self) -> int:
        found = 0
        for fact in self.facts:
            found |= fact.tokens
        return found

    def flow(self, source: int, target: int, threads: int = 0, only: int = -1, own_bit: int = LANE) -> None:
        """`target` learns what `source` knows, and the own instances of `threads` that have `own_bit`."""
        if only != -1:
            aside, self.facts = about(self.facts, ~only), about(self.facts, only)
            self.flow(source, target, threads, own_bit=own_bit)
            self.facts += aside
            return
        facts = self.facts
        for index in range(len(facts)):
            fact = facts[index]
            seen = fact.seen
            if seen & source:
                if (grown := seen | target) != seen:
                    facts[index] = Fact(grown, fact.lanes, fact.own, fact.variant, fact.flight, fact.tokens)
            elif threads and fact.own & own_bit:
                lanes = fact.lanes
                if part := lanes & (whole_warps(threads) if fact.own & WARP and own_bit == LANE else threads):
                    facts[index] = fact.for_lanes(part, seen | target)
                    if part != lanes:
                        facts.append(fact.for_lanes(lanes ^ part))

    def tell(self, threads: int, tokens: int) -> None:
        """They learn that those accesses are over, as far as they are."""
        told = (
            fact.for_lanes(fact.lanes, fact.seen | threads) if fact.variant is PLAIN and not fact.flight else fact
            for fact in about(self.facts, tokens)
        )
        self.facts = [*about(self.facts, ~tokens), *told]

    def meet(self, threads: int) -> None:
        """Within each warp, all of which `threads` holds, every lane learns what any knows."""
        facts = self.facts
        for index in range(len(facts)):
            fact = facts[index]
            if (inside := fact.seen & threads) and inside != threads:
                facts[index] = fact = fact.for_lanes(fact.lanes, fact.seen | whole_warps(inside) & threads)
            if fact.own & LANE and not fact.own & WARP and (part := fact.lanes & whole_warps(threads)):
                facts[index] = replace(fact, lanes=part, own=fact.own | WARP)
                if part != fact.lanes:
                    facts.append(fact.for_lanes(fact.lanes ^ part))

    def share_in_warps(self, threads: int, tokens: int) -> None:
        """As `meet`, but each lane tells only of its own instances of `tokens`."""
        chosen, self.facts = about(self.facts, tokens), about(self.facts, ~tokens)
        for fact in chosen:
            lanes = fact.lanes
            if fact.variant is PLAIN and (told := lanes & threads & (-1 if fact.own & LANE else fact.seen)):
                self.facts.append(replace(fact, lanes=told, own=fact.own | LANE | WARP))
                lanes ^= told
            if lanes:
                self.facts.append(fact.for_lanes(lanes))

    def hand_over(self, source: int, target: int) -> None:
        """Empties a holder into another."""
        keep = ~source
        self.facts = [
            f.for_lanes(f.lanes, f.seen & keep | target) if f.seen & source and f.seen > 0 else f for f in self.facts
        ]

    def stage(self, threads: int, shifts: list[int], own_bits: int, only: int = -1) -> None:
        """Copies what each of `threads` knows to its holder in each plane that starts at one of `shifts`."""
        staged: list[Fact] = []
        for fact in self.facts:
            if not fact.tokens & only or fact.seen < 0:
                staged.append(fact)
                continue
            if fact.tokens & ~only:
                staged.append(fact.of(fact.tokens & ~only))
            for seen, lanes, own, known, each_its_own in _views(fact, threads):
                seen |= sum(known << shift for shift in shifts)
                own |= own_bits if each_its_own else 0
                staged.append(Fact(seen, lanes, own, fact.variant, fact.flight, fact.tokens & only))
        self.facts = staged

    def unstage(self, threads: int, shift: int, only: int = -1) -> None:
        """Each of `threads` learns what its holder in a plane knows."""
        for known in {fact.seen >> shift & threads for fact in self.facts if fact.seen > 0} - {0}:
            chosen = [fact for fact in self.facts if fact.seen > 0 and fact.seen >> shift & threads == known]
            self.facts = [fact for fact in self.facts if fact not in chosen]
            part = Knowledge(chosen)
            part.flow(known << shift, known, only=only)
            self.facts += part.facts

    def derive(
        self, variant: Hashable, tokens: int, threads: int, source: Hashable = PLAIN, holder: int = 0, flight: int = 0
    ) -> None:
        """Notes that what `threads` know of `tokens` has crossed a fence; for them, or for a holder or flight."""
        told, crossed = not holder and not flight, dict[int, int]()  # for all of `threads` already, by lanes
        for fact in self.facts if told else ():
            if fact.variant == variant and not (fact.flight or threads & ~fact.seen):
                crossed[fact.lanes] = crossed.get(fact.lanes, 0) | fact.tokens
        for fact in self.facts.copy():
            if fact.variant == source and (chosen := fact.tokens & tokens & ~crossed.get(fact.lanes, 0)):
                for _, lanes, _, known, each_its_own in _views(fact, threads):
                    if known or each_its_own:
                        own = LANE if each_its_own and told else 0
                        self.add(chosen, lanes, own, known if told else holder, flight, variant)

    def forget(self, tokens: int, lanes: int = -1, derived_only: bool = False) -> None:
        facts = self.facts
        for index in reversed([i for i, fact in enumerate(facts) if fact.tokens & tokens]):
            fact = facts[index]
            if fact.lanes & lanes and not (derived_only and fact.variant is PLAIN):
                if others := fact.lanes & ~lanes:
                    facts.append(replace(fact, lanes=others, tokens=fact.tokens & tokens))
                if rest := fact.tokens & ~tokens:
                    facts[index] = fact.of(rest)
                else:
                    del facts[index]

    def tell_all(self, tokens: int) -> None:
        """Makes common knowledge of those `tokens` that their own threads have seen."""
        for fact in self.facts.copy():
            if fact.tokens & tokens and not fact.lanes & ~fact.seen:
                self.forget(fact.tokens & tokens, fact.lanes)

    def rename(self, names: dict[int, int]) -> None:
        """Replaces single tokens by others, or by 0."""
        affected = sum(names)
        renamed = []
        for fact in self.facts:
            if tokens := fact.tokens & affected:
                tokens = fact.tokens ^ tokens | sum([new for old, new in names.items() if tokens & old])
                if tokens:
                    renamed.append(fact.of(tokens))
            else:
                renamed.append(fact)
        self.facts = renamed

    def unknown_to(self, tokens: int, threads: int, any_lane: bool = False, in_order: Unit = Unit.NONE) -> Fact | None:
        """A fact about `tokens` that one of `threads` does not know; with `any_lane`, that one of their warps does not.

        A thread need not know its own work in a unit that runs `in_order`.
        """
        for fact in self.facts:
            if fact.tokens & tokens and threads & ~fact.seen and fact.variant is PLAIN:
                if in_order and fact.flight // AGES == in_order and fact.lanes == threads:
                    continue
                known = knowers(fact) & threads
                if any_lane and fact.own and whole_warps(fact.lanes) == whole_warps(fact.lanes & -fact.lanes):
                    known |= fact.lanes
                if threads & ~(whole_warps(known) if any_lane else known):
                    return fact
        return None

    def outside(self, tokens: int, holder: int) -> Fact | None:
        """A fact about `tokens` that has not reached `holder`."""
        return next((f for f in self.facts if f.tokens & tokens and not f.seen & holder and f.variant is PLAIN), None)

    def common(self, variant: Hashable) -> int:
        """The tokens of which some fact counts as known to all."""
        return reduce(or_, (f.tokens for f in self.facts if f.seen == EVERYONE and f.variant == variant), 0)

    def known_to(self, tokens: int, variant: Hashable = PLAIN) -> int:
        """The threads that know some fact about `tokens`."""
        found = 0
        for fact in self.facts:
            if fact.tokens & tokens and fact.variant == variant:
                found |= knowers(fact)
        return found

    def _in_flight(self, unit: Unit, threads: int, change: Callable[[Fact], Fact]) -> None:
        facts = self.facts
        for index in range(len(facts)):
            fact = facts[index]
            if fact.flight // AGES == unit and (part := fact.lanes & threads):
                facts[index] = change(fact.for_lanes(part))
                if part != fact.lanes:
                    facts.append(fact.for_lanes(fact.lanes ^ part))

    def commit(self, unit: Unit, threads: int, oldest: int) -> None:
        """Ages the work of `threads`. No wait of the kernel tells ages from `oldest` on apart."""
        self._in_flight(unit, threads, lambda f: replace(f, flight=f.flight + (f.flight % AGES < oldest)))

    def complete(self, unit: Unit, threads: int, pending: int, own: int, seen: int = 0, only: int = -1) -> None:
        if only != -1:
            self.facts = about(self.facts, ~only) + about(self.facts, only)

        def completed(fact: Fact) -> Fact:
            is_done = fact.flight % AGES > pending and fact.tokens & only
            return replace(fact, seen=fact.seen | seen, own=own, flight=0) if is_done else fact

        self._in_flight(unit, threads, completed)

    def publish(self, unit: Unit, threads: int, holder: int) -> None:
        """`holder` will see the work of `threads` when it is done."""
        self._in_flight(unit, threads, lambda f: replace(f, seen=f.seen | holder))

    def compact(self, everyone: int, lasting: int = -1, interest: Interest | None = None) -> frozenset[Fact]:
        """Brings the facts into a normal form. What `everyone` knows is dropped, but for `lasting` tokens.

        With `interest`, it is enough that those know it who may ask.
        """
        by_lanes: dict[tuple[int, int, int, Hashable, int], int] = {}
        for fact in self.facts:
            seen, lanes, own, variant, tokens = fact.seen, fact.lanes, fact.own, fact.variant, fact.tokens
            if own == LANE and not lanes & (lanes - 1):
                seen, own = seen | lanes, 0
            elif own == LANE and not lanes & ~seen:
                own = 0
            common = tokens if seen & everyone == everyone else 0
            if interest is not None and not common and (common := tokens & interest.settled(seen & everyone)):
                interest.relied_on |= common
            if kept := common & lasting if variant is PLAIN else common:
                key = (EVERYONE, lanes, 0, variant, 0)
                by_lanes[key] = by_lanes.get(key, 0) | kept
            if tokens != common:
                key = (seen, lanes, own, variant, fact.flight)
                by_lanes[key] = by_lanes.get(key, 0) | tokens ^ common
        plain = 0
        for (_, _, _, variant, _), tokens in by_lanes.items():
            plain |= tokens if variant is PLAIN else 0
        by_tokens: dict[tuple[int, int, Hashable, int, int], int] = {}
        for (seen, lanes, own, variant, flight), tokens in by_lanes.items():
            if tokens := tokens & plain:  # a crossing is of no use once its access has been let go
                alike = (seen, own, variant, flight, tokens)
                by_tokens[alike] = by_tokens.get(alike, 0) | lanes
        by_lanes = {}
        for (seen, own, variant, flight, tokens), lanes in by_tokens.items():
            key = (seen, lanes, own, variant, flight)
            by_lanes[key] = by_lanes.get(key, 0) | tokens
        self.facts = [Fact(*key, tokens) for key, tokens in by_lanes.items()]
        if any(fact.variant is not PLAIN for fact in self.facts):
            self._join_crossings()
            self._drop_weaker_variants()
        return frozenset(self.facts)

    def drop_crossed(self, variant: Hashable, tokens: int) -> bool:
        """Lets go of those `tokens` that all know to be over, and to have crossed a fence. Gives whether any were."""
        has_dropped, common = False, [fact for fact in self.facts if fact.seen == EVERYONE and fact.tokens & tokens]
        for crossed in (fact for fact in common if fact.variant == variant):
            for plain in (fact for fact in common if fact.variant is PLAIN and fact.tokens & crossed.tokens & tokens):
                self.forget(plain.tokens & crossed.tokens & tokens, plain.lanes & crossed.lanes)
                has_dropped = True
        return has_dropped

    def _join_crossings(self) -> None:
        """It does not matter by which fence an access has crossed, so all who know of one share a fact."""
        alike: dict[tuple[int, int, Hashable], list[Fact]] = {}
        for fact in self.facts:
            if fact.variant is not PLAIN and not fact.flight:
                alike.setdefault((fact.lanes, fact.own, fact.variant), []).append(fact)
        for (lanes, own, variant), facts in alike.items():
            if any(a.tokens & b.tokens for a, b in combinations(facts, 2)):
                parts = {0: Knowledge(facts).tokens()}  # the tokens, by who knows
                for fact in facts:
                    parts = _also_known(parts, fact.seen, fact.tokens)
                self.facts = [fact for fact in self.facts if fact not in facts]
                self.facts += [Fact(seen, lanes, own, variant, 0, tokens) for seen, tokens in parts.items()]

    def _drop_weaker_variants(self) -> None:
        """A crossing is good news, so one that fewer know of adds nothing."""
        facts = self.facts
        by_variant: dict[Hashable, list[int]] = {}
        for index, fact in enumerate(facts):
            if fact.variant is not PLAIN and not fact.flight:
                by_variant.setdefault(fact.variant, []).append(index)
        for derived in by_variant.values():
            once = twice = 0
            for index in derived:
                once, twice = once | facts[index].tokens, twice | once & facts[index].tokens
            rivals = [index for index in derived if facts[index].tokens & twice]
            for index in rivals:
                fact = facts[index]
                seen, lanes, own, tokens = fact.seen, fact.lanes, fact.own, fact.tokens
                for other in rivals:
                    if not tokens & (better := facts[other]).tokens or other == index:
                        continue
                    keeps_own = not own & ~better.own or (own == LANE and not lanes & ~better.seen) or better.seen < 0
                    if keeps_own and not (lanes & ~better.lanes or seen & ~better.seen):
                        tokens &= ~better.tokens
                facts[index] = fact.of(tokens)
        self.facts = [fact for fact in facts if fact.tokens]


def _also_known(parts: dict[int, int], holders: int, tokens: int) -> dict[int, int]:
    grown: dict[int, int] = {}
    for seen, held in parts.items():
        for knowers, part in ((seen | holders, held & tokens), (seen, held & ~tokens)):
            if part:
                grown[knowers] = grown.get(knowers, 0) | part
    return grown


def _views(fact: Fact, threads: int) -> Iterator[tuple[int, int, int, int, bool]]:
    """Splits a fact: seen, lanes, own, which of `threads` know that whole part, and whether each knows its own."""
    seen, lanes, own = fact.seen, fact.lanes, fact.own
    known = seen & threads
    mine = lanes & (whole_warps(threads) if own & WARP else threads) if own & LANE and known != threads else 0
    if own & WARP:
        for part in warps_of(mine):
            yield seen, part, own, known | threads & whole_warps(part), False
    elif mine:
        yield seen, mine, own, known, True
    if lanes != mine:
        yield seen, lanes ^ mine, own, known, False
