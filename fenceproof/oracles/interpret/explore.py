"""Every interleaving of a tiny launch.

A step that no other thread can tell apart from its neighbours runs at once. The rest are choices: each lane's
operations on mbarriers, strong accesses, a warp's arrival at a CTA barrier, and each asynchronous completion. Races are
read from the clocks. Phases are not: an event is at fault if two interleavings put it into different phases.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from msgspec import Struct

from fenceproof.errors import Undecided
from fenceproof.launch.types import Launch
from fenceproof.model import Model
from fenceproof.oracles.interpret import phases, stepping
from fenceproof.oracles.interpret.lanes import at, each, lowest
from fenceproof.oracles.interpret.program import Op, Program
from fenceproof.oracles.interpret.state import Machine, Warp
from fenceproof.oracles.interpret.steps.control import Trap
from fenceproof.oracles.interpret.violations import Log, Stop, Violation
from fenceproof.oracles.interpret.world import World
from fenceproof.ptx.syntax import Function
from fenceproof.results import Witness

LOCAL_STEPS = 100_000  # between two choices
SC_FENCES = 500  # each looks at all earlier ones, so an endless loop of them would take hours to use up its steps


class Exploration(Struct, frozen=True):
    error: Violation | None  # the first that was seen
    states: int


def explore(kernel: Function, launch: Launch, model: Model, witness: Witness, limit: int = 100_000) -> Exploration:
    """Ignores the witness's order. Raises `Undecided` beyond `limit` states."""
    program, log = Program(kernel), Log(model, lambda violation: violation.severity == "error")
    explorer, first = _Explorer(program), stepping.start(program, World(kernel, launch, model, witness), log)
    first.pairings, work = {}, [first]
    seen: set[Hashable] = set()
    try:
        while work:
            machine = work.pop()
            try:
                explorer.settle(machine)
            except Trap:
                continue
            if (key := machine.key()) in seen:
                continue
            seen.add(key)
            if len(seen) > limit:
                raise Undecided(f"there are more than {limit} states")
            successors = list(explorer.successors(machine))
            if not successors:
                stepping.report_stuck(program, machine)
            work += successors
    except Stop:
        pass
    return Exploration(log.found, len(seen))


class _Explorer:
    def __init__(self, program: Program) -> None:
        self.program, self.integers = program, program.integer_registers()

    def _groups(self, op: Op, lanes: int) -> list[int]:
        return [lanes] if op.gathers else [1 << lane for lane in each(lanes)]

    def _execute(self, machine: Machine, warp: Warp, position: int, lanes: int) -> int:
        op, lane, registers = self.program.ops[position], lowest(lanes), warp.registers
        if op.shared or op.instruction.opcode.startswith(phases.ASYNCHRONOUS):
            # A loop counter tells the runs of an instruction apart. A predicate may only say how a wait turned out.
            machine.identity = warp.index, lanes, position, tuple([at(registers[r], lane) for r in self.integers])
        return stepping.execute(machine, op, warp, position, lanes)

    def settle(self, machine: Machine) -> None:
        """Runs every step that is no choice."""
        for _ in range(LOCAL_STEPS):
            if not sum(self._advance(machine, warp) for warp in machine.warps):
                return
            if len(machine.sc_fences) > SC_FENCES:
                break
        raise Undecided("a loop does not end")

    def _advance(self, machine: Machine, warp: Warp) -> bool:
        for position, lanes in sorted(warp.strands.items()):
            op = self.program.ops[position]
            if not op.run:
                stepping.coast(self.program, warp, position, lanes)
                return True
            if stepping.skip_disabled(machine, op, warp, position, lanes) != lanes:
                return True
            done = [self._execute(machine, warp, position, g) for g in self._groups(op, lanes) if not op.shared]
            if any(done):
                return True
        return False

    def successors(self, machine: Machine) -> Iterator[Machine]:
        for flight in phases.can_land(machine):
            landed = machine.copy()
            phases.land(landed, flight)
            yield landed
        spare = None  # a step that is blocked changes nothing, so its copy serves again
        for warp in machine.warps:
            for position, lanes in warp.strands.items():
                op = self.program.ops[position]
                for group in self._groups(op, lanes) if op.shared else ():
                    for fail in (False, True):
                        spins = op.spins is None or op.spins.get((warp.index, lowest(group)))
                        if fail and (spins or stepping.tries(machine, warp, position, group)):
                            continue
                        spare = spare or machine.copy()
                        spare.fail_poll = fail
                        if self._execute(spare, spare.warps[warp.index], position, group):
                            yield spare
                            spare = None
