"""Chooses the steering for a finding, from its kind, its sites and its witness alone. The gentlest comes first."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from math import prod

from fenceproof.ptx.syntax import Instruction, Module
from fenceproof.repair import opcodes
from fenceproof.replay.counterexample import Counterexample
from fenceproof.replay.rewrite import architecture, positions
from fenceproof.replay.search import Space
from fenceproof.replay.steering import Nudge, Position, Steering, Traffic, Who
from fenceproof.results import Site, Step

SHORT, LONG = 200_000, 4_000_000  # cycles; the short one outlasts any single copy
LAG, JITTER = 20_000, 8_000  # for delays that are repeated
MAX_HELD = 12
NEAR = 3  # synchronizing instructions on each side of a site, for the search


def plan(counterexample: Counterexample, module: Module) -> Iterator[Steering]:
    planner = _Planner(counterexample, module)
    yield Steering("none")
    if counterexample.finding.kind == "launch-race":
        yield Steering("overlapped launch", overlaps=True)
        return
    yield from planner.stale_copies()
    yield from planner.delays()
    yield from planner.slow_units()
    yield from planner.slow_accesses()
    yield from planner.laggards()


def search_spaces(counterexample: Counterexample, module: Module) -> Iterator[Space]:
    """First only the sites, since code between an access and the next signal can make ptxas wait for the access."""
    planner = _Planner(counterexample, module)
    for places in planner.surroundings() if planner.sites and counterexample.finding.kind != "launch-race" else ():
        yield Space(tuple(places), counterexample.launch.threads, planner.unhurried, planner.has_tensor_copy)


def _position(site: Site) -> Position:
    return site.ptx_line, site.ptx_column


class _Planner:
    def __init__(self, counterexample: Counterexample, module: Module) -> None:
        self.finding, self.witness, self.launch = counterexample.finding, counterexample.witness, counterexample.launch
        self.module, self.instructions = module, positions(module)
        self.order = [step for step in self.witness.order if _position(step.site) in self.instructions]
        self.sites = [p for p in map(_position, self.finding.sites) if p in self.instructions]

    def delays(self) -> Iterator[Steering]:
        """The last step of the witness's order waits until all else has happened that can."""
        if not self.order or self.finding.kind == "proxy-race":  # those accesses are in order already
            return
        last = self.order[-1]
        late = self._held(last, SHORT)
        yield Steering("delay", (late,))
        opcode = self._instruction(last).opcode
        if set(last.threads) != set(late.who.threads or ()) and not (".aligned" in opcode or opcode.startswith("bar.")):
            yield Steering("delay lanes", (replace(late, who=replace(late.who, threads=last.threads)),))
        yield Steering("delay each time", (replace(late, amount=LAG, who=replace(late.who, occurrence=None)),))
        # One thread's delays add up, so the last step waits longer than all the others together.
        middle = [self._held(step, turn * SHORT) for turn, step in enumerate(self.order[1:-1][-MAX_HELD:], 1)]
        yield Steering("long delays", (*middle, replace(late, amount=LONG + sum(each.amount for each in middle))))

    def slow_units(self) -> Iterator[Steering]:
        """An asynchronous access cannot be delayed, but the unit that makes it can be kept busy."""
        lates = [_position(step.site) for step in self.order[-1:] if step.completion]
        if self.finding.kind == "register-race":
            lates = self._matching(opcodes.WGMMA, self.sites)
        if not lates or self.finding.kind == "proxy-race":
            return
        late = lates[0]
        opcode = self.instructions[late].opcode
        if opcodes.BULK_COPY.match(opcode):
            yield Steering("busy copy unit", (Nudge(late, "bulk prefetches", 64),))
            yield Steering("very busy copy unit", (Nudge(late, "bulk prefetches", 512),))
        elif opcode.startswith("wgmma.mma"):
            yield Steering("queued wgmma", (Nudge(late, "wgmma", 8),))
            yield Steering("queued narrow wgmma", (Nudge(late, "narrow wgmma", 16),))
            yield Steering("busy tensor cores", neighbours="wgmma")
        yield Steering("cold L2", cold=True)
        yield Steering("busy SM", neighbours="shared stores")

    def slow_accesses(self) -> Iterator[Steering]:
        """A missing fence shows if the earlier access is still queued when the later one starts."""
        if self.finding.kind not in ("proxy-race", "scope-race", "data-race"):
            return
        kinds: tuple[Traffic, ...] = ("shared stores", "global stores", "shared atomics")
        for site in self._matching(opcodes.GENERIC_ACCESS, self.sites[1:2]):
            places = dict.fromkeys((site, self._last_like(site)))
            queued = partial(Steering, primes_maps=self.has_tensor_copy)
            for kind in kinds:
                if self.unhurried:
                    yield queued(f"queued {kind}", tuple(Nudge(p, kind, 32, Who(self.unhurried)) for p in places))
                yield queued(f"queued {kind}, all warps", tuple(Nudge(p, kind, 32) for p in places))
            yield Steering("busy SM, global stores", neighbours="global stores")

    @cached_property
    def unhurried(self) -> tuple[int, ...]:
        """The warp of the later access must stay fast, if other warps run the earlier one too."""
        later = (step for step in self.order if _position(step.site) in self.sites[:1])
        hurried = {thread // 32 for step in later for thread in step.threads}
        return tuple(thread for thread in range(prod(self.launch.block)) if thread // 32 not in hurried)

    @property
    def has_tensor_copy(self) -> bool:
        return bool(self._matching(opcodes.TENSOR_COPY, self.sites[:1]))

    def stale_copies(self) -> Iterator[Steering]:
        """A cache is filled before the write, so that a read which nothing protects finds the old value."""
        for position in self._matching(opcodes.MAP_WRITE, self.sites):
            yield Steering("primed tensor map", (Nudge(position, "prime-map"), Nudge(position, "delay", SHORT)))
        racing = [step for step in self.order if _position(step.site) in self.sites[:2]]
        reads = [step for step in racing if self._instruction(step).opcode.startswith("ld.")]
        writes = [step for step in racing if step not in reads]
        flags = self._matching(opcodes.STRONG_READ, list(self.instructions))
        if reads and writes and flags and reads[0].cta != writes[0].cta:
            reader = Who(cta=self.witness.ctas[reads[0].cta], occurrence=0)
            writer = Who(cta=self.witness.ctas[writes[0].cta], occurrence=0)
            write = Nudge(_position(writes[0].site), "delay", LONG // 8, writer)
            primes = [Nudge(position, "prime-cache", who=reader) for position in flags]
            waits = [Nudge(position, "delay", LONG // 4, reader) for position in flags]
            yield Steering("primed L1", (write, *primes))
            yield Steering("primed L1, late reader", (write, *primes, *waits))

    def laggards(self) -> Iterator[Steering]:
        """For a schedule that needs more than one late step: part of the kernel is slow throughout."""
        threads = range(prod(self.launch.block))
        parts = {"last CTA": Who(rank=prod(self.launch.cluster) - 1)} if self._has_clusters else {}
        if len(threads) > 32:
            parts["odd warps"] = Who(tuple(thread for thread in threads if thread // 32 % 2))
            parts["even warps"] = Who(tuple(thread for thread in threads if not thread // 32 % 2))
        places = self._stretches()
        for name, who in parts.items():
            yield Steering(f"slow {name}", tuple(Nudge(position, "delay", LAG, who) for position in places))
        yield Steering("random delays", tuple(Nudge(position, "jitter", JITTER) for position in places))

    def surroundings(self) -> Iterator[list[Position]]:
        sites = [*map(self._delayable, self.sites[:2])]
        sites += map(self._last_like, self._matching(opcodes.PLAIN_ACCESS, self.sites[:2]))
        yield list(dict.fromkeys(sites))
        stretches = sorted(self._stretches())
        middles = (bisect_left(stretches, site) for site in self.sites[:2])
        near = [position for at in middles for position in stretches[max(at - NEAR, 0) : at + NEAR + 1]]
        steps = (self._delayable(_position(step.site)) for step in self.order[-MAX_HELD:])
        yield list(dict.fromkeys((*sites, *near, *steps)))

    def _stretches(self) -> list[Position]:
        """The sites, each instruction that synchronizes, and the first shared access after one."""
        places, is_first = list(map(self._delayable, self.sites)), True
        for position, instruction in self.instructions.items():
            synchronizes = bool(opcodes.SYNCHRONIZES.match(instruction.opcode))
            is_access = bool(opcodes.PLAIN_ACCESS.match(instruction.opcode)) and ".shared" in instruction.opcode
            if synchronizes or (is_first and is_access):
                places.append(position)
                is_first = synchronizes
        return list(dict.fromkeys(places))

    @property
    def _has_clusters(self) -> bool:
        return prod(self.launch.cluster) > 1 and architecture(self.module)[0] >= 90

    def _instruction(self, step: Step) -> Instruction:
        return self.instructions[_position(step.site)]

    def _matching(self, opcode: re.Pattern[str], candidates: list[Position]) -> list[Position]:
        return [position for position in candidates if opcode.match(self.instructions[position].opcode)]

    def _last_like(self, position: Position) -> Position:
        """The last access of the same sort before the next synchronization: the one most likely to be overtaken."""
        opcode, last = self.instructions[position].opcode, position
        for other, instruction in self.instructions.items():
            if other > position and (
                opcodes.SYNCHRONIZES.match(instruction.opcode) or instruction.opcode.startswith("bra")
            ):
                break
            if other > position and instruction.opcode == opcode:
                last = other
        return last

    def _held(self, step: Step, cycles: int) -> Nudge:
        """Whole warps. Every CTA that plays the step's part is one more chance."""
        warps, cluster_size = {thread // 32 for thread in step.threads}, prod(self.launch.cluster)
        who = Who(tuple(t for t in range(prod(self.launch.block)) if t // 32 in warps), occurrence=step.occurrence)
        if len({other.cta // cluster_size for other in self.order}) > 1:
            who = replace(who, cta=self.witness.ctas[step.cta])
        elif self._has_clusters:
            who = replace(who, rank=step.cta % cluster_size)
        return Nudge(self._delayable(_position(step.site)), "delay", cycles, who)

    def _delayable(self, position: Position) -> Position:
        """A loop inside a run of `wgmma` would make ptxas wait after each of them, so the delay goes before it."""
        if not self.instructions[position].opcode.startswith("wgmma.mma"):
            return position
        fences = [p for p, i in self.instructions.items() if p < position and i.opcode.startswith("wgmma.fence")]
        return max(fences, default=position)
