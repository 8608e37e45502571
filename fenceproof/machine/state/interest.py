"""Which threads ever ask about which facts. Once all of them know a fact, it no longer tells states apart.

The sets are learnt from the run itself. If one grows after a fact was let go on its word, the search starts again.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from fenceproof.isa.effects import Unit
from fenceproof.machine.state.footprints import Token, Tokens
from fenceproof.machine.state.knowledge import AGES, PLAIN, Fact, knowers, whole_warps


class Interest:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._askers: dict[Hashable, int] = {}  # by kind of token
        self._members: dict[Hashable, int] = {}
        self._owners: dict[Hashable, int] = {}  # the threads of the CTA whose exit has to know
        self._met = 0
        self._settled: dict[tuple[int, int], int] = {}
        self._waiters: dict[int, int] = {}  # by the holders of a barrier
        self._classes: list[tuple[tuple[int, int, int], tuple[int, int]]] | None = None
        self._inner: dict[Hashable, int] = {}  # barriers of inner loops, with their holders
        self._filling: dict[Hashable, int] = {}  # the holder that a barrier's own check of its waits asks
        self._barriers: set[Hashable] = set()
        self._stages: dict[Hashable, set[Hashable]] = {}
        self._waited: dict[Hashable, set[int]] = {}  # the same as holders, for waits
        self._useless: dict[int, int] = {}
        self._unheard: dict[Hashable, int] = {}  # by kind, the threads that ran a fence and may not have known of it
        self._is_blamed = False
        self.binds = False  # whether a proof rests on it; until then, a fact that was let go too soon does no harm
        self.projects = False  # whether a fact is also forgotten by those who will never ask about it
        self.live = -1  # the threads of the state at hand that have not exited
        self.relied_on = 0  # tokens of which some fact was let go
        self.oversights = 0  # how often one was let go too soon, since the search began
        self.was_hasty = False  # one was forgotten by a barrier that had to pass it on, which only raises false alarms
        self.version = 0  # counts the changes

    def start_search(self) -> None:
        for kind, threads in self._unheard.items() if self._is_blamed else ():
            self._grow(kind, threads)
        self.relied_on, self.oversights, self.was_hasty, self._is_blamed = 0, 0, False, False

    def blame(self) -> None:
        """After an alarm, the threads whose fences were left out count among those who ask."""
        self._is_blamed = True

    def among_askers(self, common: int, threads: int) -> Iterator[tuple[int, int]]:
        """Tokens that pass for common knowledge, with those of `threads` that are bound to know them."""
        for kind, members in self._members.items():
            if chosen := common & members:
                common ^= chosen
                yield chosen, self._asking(kind, threads)
        for token in self._tokens.each(common):  # among them, the parts into which a member was cut
            kind = _kind(token)
            yield token.bit, self._asking(kind, threads) if kind in self._members else threads

    def _asking(self, kind: Hashable, threads: int) -> int:
        askers = self._askers.get(kind, 0)
        if threads & ~askers:
            self._unheard[kind], self.was_hasty = self._unheard.get(kind, 0) | threads, True
        return threads & askers

    def _changed(self) -> None:
        self._settled, self._useless, self._classes = {}, {}, None
        self.version += 1

    def of_barrier(self, key: Hashable, markers: int, owners: int, threads: int, user: Hashable) -> None:
        """The barriers of one `user`, an instruction, are taken for the stages of a ring, so one teaches all."""
        stages = self._stages.setdefault(user, set()) if user else {key}
        if key not in stages or threads & ~self._askers.get(key, 0):
            self._members[key], self._owners[key] = markers, owners
            self._barriers.add(key)
            stages.add(key)
            for stage in stages:
                threads |= self._askers.get(stage, 0)
            for stage in stages:
                self._grow(stage, threads)

    def of_waiters(self, key: Hashable, holders: int, filling: int, threads: int, inner: bool, user: Hashable) -> None:
        """`inner` says that the wait stands in a loop within a loop. `filling` is one of `holders`."""
        self._filling[key] = filling
        if inner and key not in self._inner:
            self._inner[key] = holders
            self._changed()
        if threads & ~self._waiters.get(holders, 0):
            (stages := self._waited.setdefault(user, set())).add(holders)
            for stage in stages:
                threads |= self._waiters.get(stage, 0)
            self._waiters |= dict.fromkeys(stages, threads)
            self._changed()
            self.was_hasty |= bool(self.projects and self.relied_on)

    def of_access(self, token: Token, owners: int) -> None:
        """Tokens that differ only in their address are one kind, so one stage of a ring teaches all."""
        if token.bit & self._met:
            return
        self._met |= token.bit
        self._changed()
        rivals = list(self._tokens.each(self._tokens.conflicts(token) & self._met))
        kind = _kind(token)
        if token.how.role != "init" and token.region.space != "global":
            self._members[kind], self._owners[kind] = self._members.get(kind, 0) | token.bit, owners
        for asked, asker in (pair for rival in rivals for pair in ((token, rival), (rival, token))):
            self._grow(_kind(asked), asker.lanes)

    def _grow(self, kind: Hashable, threads: int) -> None:
        if threads & ~self._askers.get(kind, 0):
            self._askers[kind] = self._askers.get(kind, 0) | threads
            self._changed()
            self.oversights += bool(self._members.get(kind, 0) & self.relied_on and self.binds)

    @property
    def bypasses(self) -> bool:
        return self.projects and bool(self._inner)

    def settled(self, known: int) -> int:
        """The tokens about which nobody but `known` asks."""
        found = self._settled.get((known, self.live))
        if found is None:
            asked = (
                (members, self._askers.get(kind, 0) & self.live, self._owners[kind])
                for kind, members in self._members.items()
            )
            found = self._settled[known, self.live] = sum(
                members for members, askers, owners in asked if askers & owners and not askers & ~known
            )
        return found

    def project(self, facts: list[Fact], everyone: int) -> list[Fact]:
        """Forgetting is safe. Where a third party must pass a fact on, the search fails and is run again without."""
        if self._classes is None:
            by_askers: dict[tuple[int, int, int], tuple[int, int]] = {}
            for kind, members in self._members.items():
                if askers := whole_warps(self._askers.get(kind, 0)):
                    # The protocol of an outer loop is taken not to lean on the barriers of an inner one.
                    bypassed = sum(self._inner.values()) if kind in self._barriers and kind not in self._inner else 0
                    waiters = self._waiters[self._inner[kind]] if kind in self._inner else -1
                    key = askers, bypassed, waiters
                    tokens, needed = by_askers.get(key, (0, 0))
                    by_askers[key] = tokens | members, needed | self._filling.get(kind, 0)
            self._classes = list(by_askers.items())
        projected: list[Fact] = []
        inits, barriers = self._tokens["init"], sum(self._waiters)
        for fact in facts:
            seen, lanes, variant, flight, tokens = fact.seen, fact.lanes, fact.variant, fact.flight, fact.tokens
            if variant is not PLAIN and seen > 0 and not tokens & ~inits:
                seen &= ~barriers  # the fence of an init is taken not to be passed on by an mbarrier
            for (askers, bypassed, waiters), (members, needed) in self._classes if seen > 0 else ():
                if chosen := tokens & members:
                    carriers = askers | whole_warps(lanes)
                    unaware = askers & ~knowers(fact)
                    if flight // AGES == Unit.TC_PIPE:
                        unaware &= waiters | ~whole_warps(lanes)  # commits of one thread arrive in order
                    kept = seen & (needed | ~(everyone & ~carriers | bypassed | self._holders_beside(unaware)))
                    projected.append(Fact(kept, lanes, fact.own, variant, flight, chosen))
                    self.relied_on |= chosen
                    if not (tokens := tokens ^ chosen):
                        break
            if tokens:
                projected.append(Fact(seen, lanes, fact.own, variant, flight, tokens))
        return projected

    def _holders_beside(self, threads: int) -> int:
        """Those of the barriers on which none of `threads` waits."""
        if threads not in self._useless:
            self._useless[threads] = sum(holders for holders, waiters in self._waiters.items() if not waiters & threads)
        return self._useless[threads]


def _kind(token: Token) -> Hashable:
    return token.region, token.how, token.lanes
