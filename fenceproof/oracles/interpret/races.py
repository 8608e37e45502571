"""Judges each access against the earlier ones on its bytes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from fenceproof.launch.types import EARLIER_LAUNCH, NOBODY
from fenceproof.oracles.interpret import clocks
from fenceproof.oracles.interpret.clocks import EXEC, Clock, Mark
from fenceproof.oracles.interpret.lanes import WARP, at, is_single, lowest
from fenceproof.oracles.interpret.lifetimes import keep_alive, overwrite_barrier
from fenceproof.oracles.interpret.shadow import Piece, Slot, Stamp
from fenceproof.oracles.interpret.state import Machine

IN_ISSUE_ORDER = ("tcgen05.mma", "tcgen05.cp", "tcgen05.shift")
PIPELINED = {("tcgen05.cp", "tcgen05.mma"), ("tcgen05.shift", "tcgen05.mma"), ("tcgen05.mma", "tcgen05.shift")}


class Fault(NamedTuple):
    kind: str
    why: str
    rule: str = ""
    doubtful: bool = False


def touch(machine: Machine, slot: Slot, time: int, viewers: Iterable[tuple[int, Clock]], what: Hashable = None) -> None:
    """`viewers` says what the slot's lanes know. An asynchronous operation is one lane with a published clock."""
    if slot.memory.space == "private":
        return
    stamps, stamp, viewers = machine.stamps, Stamp(time, what), list(viewers)
    if slot.memory.space != "global":
        _use_cta_memory(machine, slot, time, viewers)
    elif machine.world.starts_early:
        _follow_earlier_launch(machine, slot, viewers)
    lines = machine.log.lines if slot.memory.space == "global" else None
    matters = lines is None or slot.access.instruction.line in lines
    for earlier in slot.neighbours:
        if not (matters or earlier.access.instruction.line in (lines or ())):
            continue
        if (before := stamps.get(earlier)) is not None and not _are_joint_atomics(machine, earlier, slot):
            for lanes, clock in viewers:
                if not _plainly_ordered(earlier, before.time, slot, clock) and slot.shape.overlap(earlier.shape):
                    _Pairs(machine, slot, stamp, earlier, before, clock).judge(lanes)
    if (
        matters
        and slot.access.writes
        and not is_single(slot.lanes)
        and len(slot.shape.overlap(slot.shape)) > len(slot.pieces)
    ):
        _Pairs(machine, slot, stamp, slot, stamp, machine.world.zero).judge(slot.lanes)
    stamps[slot] = stamp


def _follow_earlier_launch(machine: Machine, slot: Slot, viewers: list[tuple[int, Clock]]) -> None:
    access, writer, column = slot.access, slot.memory.written_by, machine.world.agent(EARLIER_LAUNCH)
    if (access.writes or writer != NOBODY) and any(c.unseen(clocks.GLOBAL_READ, column, 1, 1) for _, c in viewers):
        rule = "" if writer == EARLIER_LAUNCH else "access-before-launch-wait"
        machine.log.report("launch-race", [access.instruction], f"{slot.memory.name} is touched before the wait", rule)


def version(machine: Machine, read: Slot) -> Hashable:
    """Equal for two reads of the same bytes only if nothing wrote them in between."""
    stamps = machine.stamps
    return frozenset([(write, stamps[write].time) for write in read.neighbours if write in stamps])


def _are_joint_atomics(machine: Machine, earlier: Slot, later: Slot) -> bool:
    """A shortcut for atomics of threads whose scopes hold each other, which need no order."""
    first, second = earlier.access, later.access
    if not (first.atomic and second.atomic) or first.unit or second.unit:
        return False
    return min(first.scope or 0, second.scope or 0) >= machine.world.distance(earlier.cta, later.cta)


def _plainly_ordered(earlier: Slot, time: int, later: Slot, clock: Clock) -> bool:
    """A shortcut for most pairs. It may say no where the full rules say yes."""
    first, second, row = earlier.access, later.access, earlier.row
    if "barrier" in first.marks or "nc" in first.marks or "nc" in second.marks:
        return False
    if first.unit.startswith("tcgen05") and (row == EXEC or second.proxy == "generic"):
        return False
    if second.proxy != "generic":
        if later.memory.space != "shared":
            return False
        if first.proxy == "generic":
            row = clocks.shared_bridge(later.memory.cta)
    return not clock.unseen(row, earlier.first, earlier.lanes, time)


def _use_cta_memory(machine: Machine, slot: Slot, time: int, viewers: list[tuple[int, Clock]]) -> None:
    access, owner = slot.access, slot.memory.cta
    cta = machine.ctas[owner]
    if (access.unit or owner != slot.cta) and access.unit != "tcgen05.dealloc":
        excused = access.unit == "cp.async" or access.unit == "bulk store"
        for lanes, clock in viewers:
            mark = Mark(slot.first, lanes, time, access.instruction)
            keep_alive(machine, owner, slot.cta, mark, clock, "exit-with-copy-in-flight" if excused else "")
    if cta.control and slot.memory.space == "shared" and access.writes and access.proxy == "generic":
        cta.control &= ~slot.shape.bytes_from_zero
    if slot.memory.space == "shared" and slot not in machine.stamps:
        unwritten = slot.shape.bytes & ~(cta.written >> slot.shape.low)
        if unwritten and (access.atomic or not access.writes) and "unused" not in access.marks:
            skipped = not unwritten & ~(cta.skipped >> slot.shape.low)
            message = f"nothing wrote byte {slot.shape.low + lowest(unwritten)} of shared memory"
            is_load = not (skipped or access.unit or access.atomic)
            rule = "read-of-skipped-cp-async" if skipped else "unwritten-read-unused" * is_load
            machine.log.report("uninitialized", [access.instruction], message, rule, doubtful=is_load)
            if is_load:
                machine.ctas[slot.cta].unwritten_reads[slot.warp, access.instruction] = message
        if unwritten and access.writes:
            cta.written |= slot.shape.bytes_from_zero


@dataclass(slots=True)
class _Pairs:
    """The pairs of lanes in which `later` meets `earlier`."""

    machine: Machine
    later: Slot
    now: Stamp
    earlier: Slot
    then: Stamp
    clock: Clock
    mine: Piece = (0, 0, 0)
    theirs: Piece = (0, 0, 0)

    def judge(self, lanes: int) -> None:
        later, earlier = self.later, self.earlier
        faults, judged, values = set(), set(), self.now.what
        # Lanes that know the same, and put one value at one address, need not each be judged.
        is_plain = not later.access.unit and len(later.pieces) == later.lanes.bit_count()
        for self.mine, self.theirs in later.shape.overlap(earlier.shape):
            lane, is_own = self.mine[0], self.mine[0] == self.theirs[0]
            if lanes >> lane & 1 and not (self.now is self.then and is_own):
                value = values[lane] if is_plain and isinstance(values, tuple) else None if is_plain else lane
                if (case := (self.mine[1:], value, self.theirs, is_own)) not in judged:
                    judged.add(case)
                    faults.add(self._fault())
                if "barrier" in earlier.access.marks and "barrier" not in later.access.marks:
                    overwrite_barrier(self.machine, later, self.theirs[1], self.clock, self.mine[0])
                if later.issuer >= 0 and earlier.issuer >= 0:
                    break
        for fault in sorted(filter(None, faults)):
            sites = later.access.instruction, earlier.access.instruction
            message = f"lines {sites[0].line} and {sites[1].line} conflict in {later.memory.name}: {fault.why}"
            self.machine.log.report(fault.kind, sites, message, fault.rule, fault.doubtful)

    def _knows(self, row: int, clock: Clock | None = None) -> bool:
        clock, earlier, time, lane = clock or self.clock, self.earlier, self.then.time, self.theirs[0]
        if not clock.unseen(row, earlier.first, 1 << lane, time):
            return True
        if earlier.also is not None and not clock.unseen(row, earlier.also, 1, time):
            return True
        if (earlier.warp, lane) != (self.later.warp, self.mine[0]) or self.later.access.unit not in ("", "cp.async"):
            return False
        if earlier.access.unit == "cp.async":
            return not clock.unseen(row, WARP, 1 << lane, time)
        return not earlier.access.unit and row < clocks.IN_PROGRAM_ORDER

    def _fault(self) -> Fault | None:
        first, second = self.earlier.access, self.later.access
        if self.later.memory.space == "tensor":
            return self._in_tensor_memory()
        if "nc" in first.marks or "nc" in second.marks:
            return Fault("data-race", "a non-coherent load reads bytes that the launch writes")
        ordered = self._knows(self.earlier.row) or self._observed()
        if ordered:
            return self._across_proxies()
        if self._through_reader():
            return None
        opcodes = first.instruction.opcode, second.instruction.opcode
        if self.earlier.warp == self.later.warp and all(opcode.startswith("wmma") for opcode in opcodes):
            return None
        if self.earlier.warp == self.later.warp and first.instruction in second.follows:
            return Fault("data-race", "no barrier of the warp lies between them", "matrix-store-after-load")
        if first.unit == second.unit == "st.async" and self._knows(clocks.PEER_READ):
            return Fault("scope-race", "the slot is freed at `.cta` scope", "st-async-refill-at-cta-scope")
        if not first.writes and "feeds wgmma" in first.marks and second.proxy == "async" and self._knows(EXEC):
            return Fault("proxy-race", "only a `wgmma` orders the read", "read-feeds-wgmma", doubtful=True)
        if not (first.writes or first.unit) and self._follows_election():
            return Fault("data-race", "only `elect.sync` orders the read", "elected-lane-releases", doubtful=True)
        both_strong = first.scope is not None and second.scope is not None and first.proxy == second.proxy
        same_bytes = self.mine[1:] == self.theirs[1:] or (first.atomic and second.atomic)
        same_bytes |= 0 < first.element == second.element  # a vector is one access for each element
        if both_strong and same_bytes:
            distance = self.machine.world.distance(self.earlier.cta, self.later.cta)
            if min(first.scope or 0, second.scope or 0) >= distance:
                return self._among_strong()
            return Fault("scope-race", "their scopes do not hold each other")
        if first.writes and second.writes and (excuse := self._same_value()):
            return excuse
        if not self.later.memory.named and first.scope is second.scope is None and first.proxy == second.proxy:
            return Fault("data-race", "the spec does not name the buffer", doubtful=True)
        if self._knows(clocks.IF_CAS_ACQUIRED) and not self._knows(clocks.GLOBAL_READ):
            return Fault("scope-race", "a spin on atom.cas does not acquire", "cas-spin-without-acquire")
        if self._knows(clocks.IF_STRONG):
            return Fault("scope-race", "what lies between them is too weak or too narrow")
        return Fault("data-race", "nothing orders them")

    def _follows_election(self) -> bool:
        """Whether the reader's warp has elected a lane since, and the later access follows that."""
        earlier = self.earlier
        elections = self.machine.warps[earlier.warp].elections
        return any(
            last >= self.then.time and not self.clock.unseen(earlier.row, earlier.first, 1 << lane, self.then.time)
            for lane, last in elections.items()
        ) and self._knows(EXEC)

    def _observed(self) -> bool:
        """A strong write precedes, at its own bytes, what follows a read that saw it, also through atomics."""
        chain, number = self.machine.chains.get((self.earlier, self.theirs[0]), (None, 0))
        column = self.machine.world.known_agent(chain)
        return column is not None and not self.clock.unseen(clocks.GLOBAL_WRITE, column, 1, number)

    def _through_reader(self) -> bool:
        """A write precedes what follows the completion of an operation that read its bytes, as in a tcgen05 ring."""
        if not self.earlier.access.writes or self.later.memory.space != "shared" or not self._knows(EXEC):
            return False
        low, high = max(self.mine[1], self.theirs[1]), min(self.mine[2], self.theirs[2])
        uncovered = (1 << high - low) - 1 << low
        for reader in self.earlier.neighbours:
            stamp = self.machine.stamps.get(reader) if reader.access.unit and not reader.access.writes else None
            if stamp and not self.clock.unseen(reader.row, reader.first, reader.lanes, stamp.time):
                uncovered &= ~reader.shape.bytes_from_zero
        return not uncovered

    def _among_strong(self) -> Fault | None:
        first, second = self.earlier.access.marks, self.later.access.marks
        if "volatile" in first & second and "spin" not in first | second and self.earlier.warp == self.later.warp:
            return Fault("data-race", "volatile does not order lanes", "volatile-lane-exchange")
        if "vector" in first | second and not self.later.access.atomic:
            return Fault("data-race", "the vector may tear", "flag-and-value-in-one-vector")
        return None

    def _same_value(self) -> Fault | None:
        first, second, a, b = self.earlier.access, self.later.access, self.then.what, self.now.what
        if a is None or b is None or first.unit != second.unit:
            return None
        if first.unit == "cp.async":
            assert isinstance(a, int | tuple) and isinstance(b, int | tuple)
            a, b = at(a, self.theirs[0]) - self.theirs[1], at(b, self.mine[0]) - self.mine[1]
        elif not first.unit:
            low, high = max(self.mine[1], self.theirs[1]), min(self.mine[2], self.theirs[2])
            a, b = _stored(self.earlier, a, self.theirs, low, high), _stored(self.later, b, self.mine, low, high)
        if a != b:
            return None
        # Inputs that the witness leaves at 0 make different terms look equal.
        if not first.unit and "data" in first.marks | second.marks:
            return Fault("data-race", "unordered writes, equal for these inputs", "maybe-same-value-writes", True)
        return Fault("data-race", "unordered writes of one value", "same-value-writes")

    def _across_proxies(self) -> Fault | None:
        first, second, memory = self.earlier.access, self.later.access, self.later.memory
        if second.proxy == "tensormap":
            return self._map_unfenced()
        after_tcgen05 = first.unit.startswith("tcgen05") and second.proxy == "generic"
        across_ctas = memory.space == "global" and first.proxy == "async" and self.earlier.cta != self.later.cta
        if not (after_tcgen05 or (second.proxy == "async" and (first.proxy == "generic" or across_ctas))):
            return None
        why = "no proxy fence lies between them"
        if memory.space == "shared":
            if self._knows(clocks.shared_bridge(memory.cta)):
                return None
            return Fault("proxy-race", why, "overwrite-after-tcgen05-read") if after_tcgen05 else self._habit(why)
        if self._knows(clocks.global_bridge(self.later.cta)):
            return None
        if any(self._knows(clocks.global_bridge(cta)) for cta in range(len(self.machine.ctas))):
            return Fault("proxy-race", "the proxy fence is in another CTA", "global-fence-in-other-cta")
        return Fault("proxy-race", why, "async-to-async-across-ctas" if across_ctas else "")

    def _habit(self, why: str) -> Fault:
        """Names the pattern, if any, that a missing fence from generic to async in shared memory falls under."""
        first, second, machine = self.earlier.access, self.later.access, self.machine
        _, start, end = self.theirs
        span = (1 << end - start) - 1
        if machine.ctas[self.later.memory.cta].control >> start & span == span:
            return Fault("proxy-race", why, "copy-over-control-slot")
        signalled = machine.warps[self.earlier.warp].copies_signalled >= self.then.time
        if first.unit == "cp.async" and second.unit in ("wgmma", "tcgen05.mma", "tcgen05.cp") and signalled:
            return Fault("proxy-race", why, "cp-async-mbarrier-unfenced", doubtful=True)
        if not first.writes and "feeds wgmma" in first.marks:
            return Fault("proxy-race", why, "read-feeds-wgmma", doubtful=True)
        with_issuer = machine.warps[self.later.warp].met.get(self.earlier.warp, 0) >= self.then.time
        if not first.writes and not with_issuer and self._knows(clocks.MET_AT_BARRIER):
            return Fault("proxy-race", why, "readers-met-before-release")
        return Fault("proxy-race", why)

    def _map_unfenced(self) -> Fault | None:
        row = clocks.MAP_IN_CTA if self.earlier.cta == self.later.cta else clocks.MAP_ANYWHERE
        for (place, mark), acquired in self.machine.ctas[self.later.cta].maps_acquired.items():
            here = place == (self.later.memory, self.mine[1])
            ordered = self.clock.unseen(clocks.GLOBAL_WRITE, mark.first, mark.lanes, mark.time) != mark.lanes
            if here and ordered and self._knows(row, acquired):
                return None
        return Fault("proxy-race", "no tensormap release and acquire lie between them")

    def _in_tensor_memory(self) -> Fault | None:
        first, second = self.earlier.access.unit, self.later.access.unit
        same_issuer = self.earlier.issuer == self.later.issuer
        if first == second == "tcgen05.dealloc":
            return None
        if first in IN_ISSUE_ORDER and second in IN_ISSUE_ORDER and not self._knows(clocks.AFTER_THREAD_SYNC):
            pipelined = (first, second) in PIPELINED or (first == second == "tcgen05.mma" and self._same_product())
            if same_issuer and not (pipelined or self._knows(EXEC)):
                return Fault("data-race", "they are not a pipelined pair", "tcgen05-issue-order")
            if pipelined and (same_issuer or not self._issue_unseen(clocks.AFTER_THREAD_SYNC)):
                return None
            if pipelined and not self._issue_unseen(EXEC):
                return Fault("data-race", "a tcgen05.fence is missing", "tcgen05-fence-missing")
        if not self._knows(EXEC):
            return Fault("data-race", "the first may not be complete")
        in_one_warp = self.earlier.warp == self.later.warp and first not in IN_ISSUE_ORDER
        if in_one_warp or self._knows(clocks.AFTER_THREAD_SYNC):
            return None
        return Fault("data-race", "a tcgen05.fence is missing", "tcgen05-fence-missing")

    def _issue_unseen(self, row: int) -> int:
        return self.clock.unseen(row, self.earlier.issuer, 1, self.then.time)

    def _same_product(self) -> bool:
        return self.now.what == self.then.what


def _stored(slot: Slot, values: Hashable, piece: Piece, low: int, high: int) -> int:
    """The bytes `low..high` of what a lane stored. Its pieces hold its value in order, low bits first."""
    assert isinstance(values, int | tuple)
    lane, start, _ = piece
    before = slot.pieces[: slot.pieces.index(piece)]
    skip = sum(end - begin for owner, begin, end in before if owner == lane) + low - start
    return at(values, lane) >> 8 * skip & (1 << 8 * (high - low)) - 1
