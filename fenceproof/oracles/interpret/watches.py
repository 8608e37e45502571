"""Steps that look at an instruction before it runs. They slow a run down, so only a claim of their kind gets them."""

from __future__ import annotations

from collections import defaultdict
from typing import Literal

from fenceproof.oracles.interpret.clocks import EXEC, GLOBAL_READ
from fenceproof.oracles.interpret.lanes import at, each
from fenceproof.oracles.interpret.program import Program, Run, Text
from fenceproof.oracles.interpret.registers import RegisterWatch
from fenceproof.oracles.interpret.state import Machine, Warp

_MOST_ANSWERS = 200


class Watch:
    """It keeps the state of one run."""

    def start(self) -> None:
        pass

    def before(self, text: Text) -> Run | None:
        return None

    def unblock(self, program: Program, machine: Machine) -> bool:
        """Nothing can move. Whether it has changed that."""
        return False


class Registers(Watch):
    def start(self) -> None:
        self._warps: dict[int, RegisterWatch] = defaultdict(RegisterWatch)

    def before(self, text: Text) -> Run:
        def run(machine: Machine, warp: Warp, lanes: int) -> int:
            if lanes & 1 or text.name != "wgmma":  # one lane stands for its warp
                for other, why in self._warps[warp.index].see(text.instruction):
                    machine.log.report("register-race", [text.instruction, other], why)
            return lanes

        return run


Lack = Literal["barrier", "order", "scope"]


def _orders(text: Text, side: Literal["acquire", "release"], lack: Lack) -> bool:
    other = "release" if side == "acquire" else "acquire"
    is_fence = text.name in ("fence", "membar") and not text.has("proxy", other, "mbarrier_init")
    return (is_fence or text.has(side, "acq_rel")) and text.name != "mbarrier" and (text.has("sys") or lack != "scope")


class Outside(Watch):
    """It stands in for the host or another GPU, and looks at one flag and one access. Both go by their lines."""

    def __init__(self, flag: int, access: int, lack: Lack) -> None:
        self._flag, self._access, self._lack = flag, access, lack

    def start(self) -> None:
        self._answers: dict[tuple[int, int], int] = defaultdict(int)

    def unblock(self, program: Program, machine: Machine) -> bool:
        """The flag may take any value, so each that a spinning thread has in a register is tried, and the next."""
        has_written = False
        for warp in machine.warps:
            for position, lanes in warp.strands.items():
                op = program.ops[position]
                if op.asks and not op.passed and (number := self._answers[warp.index, position]) < _MOST_ANSWERS:
                    self._answers[warp.index, position] += 1
                    size = 8 if op.instruction.opcode.endswith("64") else 4
                    words = next((n for n in (2, 4, 8) if f".v{n}." in op.instruction.opcode), 1)
                    for lane in each(lanes):
                        held = sorted({at(value, lane) + more for value in warp.registers for more in (0, 1)})
                        memory, offset = machine.world.buffer_at(at(op.asks(warp), lane))
                        for word in range(words):
                            machine.contents.write(memory, offset + word * size, size, held[number % len(held)])
                    has_written = True
        machine.stir()
        return has_written


class OutsideWait(Outside):
    def start(self) -> None:
        super().start()
        self._waited: dict[int, int] = defaultdict(int)  # lanes by warp
        self._early_read: Text | None = None

    def before(self, text: Text) -> Run | None:
        line, acquires = text.instruction.line, _orders(text, "acquire", self._lack)

        def run(machine: Machine, warp: Warp, lanes: int) -> int:
            waited, acquired = machine.world.agent("waited"), machine.world.agent("acquired")
            if line == self._flag:
                self._waited[warp.index] |= lanes
                warp.update(lanes, lambda view: view.knowing(view.clock.learn(waited, 1, 1)))
            if acquires and (own := lanes & self._waited[warp.index]):
                warp.update(own, lambda view: view.knowing(view.clock.learn(acquired, 1, 1)))
            for _, view in warp.viewers(lanes) if line == self._access else ():
                if view.clock.unseen(EXEC, waited, 1, 1):
                    self._early_read = text
                elif view.clock.unseen(GLOBAL_READ, acquired, 1, 1):
                    machine.log.report("scope-race", [text.instruction], "the wait before it is not acquired")
            if self._lack == "barrier" and self._early_read and any(self._waited.values()):
                machine.log.report("data-race", [self._early_read.instruction], "it need not follow the wait")
            return lanes

        return run if acquires or line in (self._flag, self._access) else None


class OutsideSignal(Outside):
    def start(self) -> None:
        super().start()
        self._writers: set[int] = set()  # warps

    def before(self, text: Text) -> Run | None:
        line, releases = text.instruction.line, _orders(text, "release", self._lack)
        is_signal, is_fence = line == self._flag, text.name in ("fence", "membar")

        def run(machine: Machine, warp: Warp, lanes: int) -> int:
            def agent(what: str, writer: int) -> int:
                return machine.world.agent((what, writer))

            def learn(threads: int, fact: int) -> None:
                warp.update(threads, lambda view: view.knowing(view.clock.learn(fact, 1, 1)))

            if line == self._access:
                self._writers.add(warp.index)
                learn(lanes, agent("wrote", warp.index))
            for writer in self._writers if is_signal or (releases and is_fence) else ():
                for held, view in list(warp.viewers(lanes)):
                    if view.clock.unseen(EXEC, agent("wrote", writer), 1, 1):
                        if is_signal and self._lack == "barrier" and machine.warps[writer].cta == warp.cta:
                            machine.log.report("data-race", [text.instruction], "it need not follow the write")
                    elif is_fence:
                        learn(held, agent("released", writer))
                    elif not releases and view.clock.unseen(EXEC, agent("released", writer), 1, 1):
                        machine.log.report("scope-race", [text.instruction], "the write before it is not released")
            return lanes

        return run if (releases and is_fence) or line in (self._flag, self._access) else None
