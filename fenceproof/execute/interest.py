"""Which threads ever ask about which facts. Once all of them know a fact, it no longer tells states apart.

The sets are learnt from the run itself. If one grows after a fact was let go on its word, the search starts again.
"""

from __future__ import annotations

from collections.abc import Hashable

from fenceproof.execute.footprints import Token, Tokens


class InterestGrew(Exception):
    pass


class Interest:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._askers: dict[Hashable, int] = {}  # by kind of token
        self._members: dict[Hashable, int] = {}
        self._owners: dict[Hashable, int] = {}  # the threads of the CTA whose exit has to know
        self._met = 0
        self._settled: dict[int, int] = {}
        self.relied_on = 0  # tokens of which some fact was let go

    def of_barrier(self, key: Hashable, markers: int, owners: int, threads: int) -> None:
        if threads & ~self._askers.get(key, 0):
            self._members[key], self._owners[key] = markers, owners
            self._grow(key, threads)

    def of_access(self, token: Token, owners: int) -> None:
        """Tokens that differ only in their address are one kind, so one stage of a ring teaches all."""
        if token.bit & self._met:
            return
        self._met |= token.bit
        self._settled.clear()
        rivals = list(self._tokens.each(self._tokens.conflicts(token) & self._met))
        kind = _kind(token)
        if token.how.role != "init" and token.region.space != "global":
            self._members[kind], self._owners[kind] = self._members.get(kind, 0) | token.bit, owners
        outgrown = False
        for asked, asker in (pair for rival in rivals for pair in ((token, rival), (rival, token))):
            try:
                self._grow(_kind(asked), asker.lanes)
            except InterestGrew:
                outgrown = True
        if outgrown:
            raise InterestGrew

    def _grow(self, kind: Hashable, threads: int) -> None:
        if threads & ~self._askers.get(kind, 0):
            self._askers[kind] = self._askers.get(kind, 0) | threads
            self._settled.clear()
            if self._members.get(kind, 0) & self.relied_on:
                raise InterestGrew

    def settled(self, known: int) -> int:
        """The tokens about which nobody but `known` asks."""
        found = self._settled.get(known)
        if found is None:
            asked = ((members, self._askers.get(kind, 0), self._owners[kind]) for kind, members in self._members.items())
            found = self._settled[known] = sum(members for members, askers, owners in asked if askers & owners and not askers & ~known)
        return found


def _kind(token: Token) -> Hashable:
    return token.region, token.how, token.lanes
