"""A finding in terms of the kernel's instructions, and the places near it where code could go."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Literal

from msgspec import Struct

from fenceproof.launch.types import Launch
from fenceproof.ptx.syntax import Instruction
from fenceproof.repair import opcodes
from fenceproof.repair.changes import Change, Editor
from fenceproof.repair.edits import Spelling
from fenceproof.repair.flow import Flow
from fenceproof.results import Finding, Site, Step

NEAR = 5  # places that are tried on each side of a site
_FARTHER = 0.25  # a place costs this much more for each nearer one, since it is less likely to be meant
_UNLIKELY = 32


@dataclass(frozen=True, slots=True)
class Place:
    side: Literal["before", "after"]
    anchor: Instruction
    rank: int = 0


class Fault(Struct, frozen=True):
    finding: Finding
    editor: Editor
    launch: Launch
    locate: Callable[[Site], Instruction]
    made: tuple[Change, ...] = ()  # for earlier errors

    @property
    def flow(self) -> Flow:
        return self.editor.flow

    @property
    def sites(self) -> list[Instruction]:
        return [self.locate(site) for site in self.finding.sites]

    @property
    def steps(self) -> tuple[Step, ...]:
        return (*self.finding.schedule, *(self.finding.witness.order if self.finding.witness else ()))

    @property
    def is_clustered(self) -> bool:
        return prod(self.launch.cluster) > 1

    @property
    def has_hopper_instructions(self) -> bool:
        module = self.editor.module
        target = re.search(r"\d+", module.target)
        return target is not None and int(target[0]) >= 90 and module.version >= (8, 0)

    @property
    def scopes(self) -> tuple[str, ...]:
        """From the narrowest that holds all the CTAs of the schedule."""
        ctas = {step.cta for step in self.steps}
        clusters = {cta // prod(self.launch.cluster) for cta in ctas}
        return ("gpu",) if len(clusters) > 1 else ("cluster", "gpu") if len(ctas) > 1 else ("cta", "gpu")

    def involved(self, test: re.Pattern[str]) -> list[Instruction]:
        """The instructions of one family among the sites and the schedule."""
        named = dict.fromkeys((*self.sites, *(self.locate(step.site) for step in self.steps)))
        return [instruction for instruction in named if test.match(instruction.opcode)]

    def as_changed(self, test: re.Pattern[str]) -> Callable[[Instruction], bool]:
        """Also passes an instruction that an earlier change has made one of the family."""
        parts = (part for change in self.made for part in change.parts if part.placement == "instead")
        changed = {part.anchor for part in parts if test.match(re.sub(r"^@\S+ ", "", part.code))}
        return lambda instruction: instruction in changed or bool(test.match(instruction.opcode))

    def nearby(self, test: re.Pattern[str], count: int) -> list[Instruction]:
        """Those that are involved, then up to `count` on each side of each of the first two sites."""
        found = self.involved(test)
        for site in self.sites[:2]:
            found += self.flow.preceding(site, test, count) + self.flow.following(site, test, count)
        return list(dict.fromkeys(found))

    def after(self, site: Instruction, count: int = NEAR) -> list[Place]:
        onward = [
            Place("before", i, rank) for rank, i in enumerate(self.flow.following(site, self.flow.is_boundary, count))
        ]
        return onward if site in self.flow.spinning else [*onward, Place("after", site, 1)]

    def before(self, site: Instruction, count: int = NEAR) -> list[Place]:
        # Code inside a run of `wgmma` makes ptxas wait after each one.
        inside = opcodes.WGMMA.match(site.opcode) or site in self.flow.spinning
        anchors = ([] if inside else [site]) + self.flow.preceding(site, self.flow.is_boundary, count)
        return [Place("before", anchor, rank) for rank, anchor in enumerate(anchors)]

    def between(self, earlier: Instruction, later: Instruction, count: int = NEAR) -> list[Place]:
        return self.after(earlier, count) + self.before(later, count)

    def inserted(
        self, places: Iterable[Place], code: str | Callable[[Spelling], str], summary: str, weight: float
    ) -> Iterator[Change]:
        for place in places:
            if not opcodes.EXIT.match(place.anchor.opcode) or self.finding.kind == "early-exit":
                factor = (1 + _FARTHER * place.rank) * (_UNLIKELY if self._is_beside_the_loops(place.anchor) else 1)
                yield self.editor.insert(place.side, place.anchor, code, summary, weight * factor)

    def _is_beside_the_loops(self, anchor: Instruction) -> bool:
        """Code outside the sites' loops is cheap, but seldom helps unless it lies on a path from one to the other."""
        flow, pair = self.flow, self.sites[:2]
        if flow.depth[anchor] >= min(flow.depth[site] for site in pair):
            return False
        return not any(
            flow.reaches(a, anchor) and flow.reaches(anchor, b) for a, b in zip(pair, pair[::-1], strict=True)
        )


def ranked(changes: Iterable[Change]) -> Iterator[Change]:
    """For alternatives that are listed from the likeliest."""
    return (change.scaled(1 + _FARTHER * rank) for rank, change in enumerate(changes))
