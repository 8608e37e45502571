"""Small asynchronous writes that complete on an mbarrier: `st.async`, `red.async` and `try_cancel`."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from fenceproof.oracles.interpret.addressing import Operation, locate
from fenceproof.oracles.interpret.clocks import CLUSTER
from fenceproof.oracles.interpret.integers import ones
from fenceproof.oracles.interpret.lanes import at
from fenceproof.oracles.interpret.memory import Memory
from fenceproof.oracles.interpret.program import Op, Pointer, Text, assign, decodes
from fenceproof.oracles.interpret.shadow import Access
from fenceproof.oracles.interpret.steps.accesses import atomic_update, pack
from fenceproof.oracles.interpret.steps.bulk import each_lane, signal
from fenceproof.oracles.interpret.steps.mbarriers import barrier_at


def _deliver(
    operation: Operation,
    lane: int,
    access: Access,
    pointers: tuple[Pointer, Pointer],
    size: int,
    everywhere: bool = False,
) -> Iterator[tuple[Memory, int]]:
    """A small write that completes on a barrier of the CTA that it goes to. Gives each place that it reaches."""
    machine, warp, instruction = operation.machine, operation.warp, access.instruction
    place = locate(machine, warp, pointers[0], at(pointers[0].read(warp), lane), size, size)
    barrier = barrier_at(machine, warp, pointers[1], at(pointers[1].read(warp), lane))
    if not place or not barrier:
        return
    if place[0].cta != barrier[0]:
        machine.log.report("out-of-bounds", [instruction], "the mbarrier is not in the CTA that gets the bytes")
        return
    for owner in machine.world.cluster_of(warp.cta) if everywhere else [barrier[0]]:
        stream, memory = (
            machine.world.agent((operation.issuer, instruction, place, barrier, owner)),
            machine.world.shared[owner],
        )
        operation.touch(access, stream, memory, (place[1], size), [(place[1], place[1] + size)])
        signal(operation, instruction, stream, (owner, barrier[1]), size)
        yield memory, place[1]


@decodes("st.async", "red.async")
def remote_store(text: Text) -> Op:
    pointers, bits = (text.pointer(0), text.pointer(2)), text.bits()
    sources, update = text.registers(text.operands[1]), atomic_update(text) if text.name == "red" else None
    access = Access(text.instruction, True, "st.async", scope=CLUSTER if update else None, atomic=bool(update))
    size = len(sources) * bits // 8

    def issue(operation: Operation, lane: int) -> None:
        machine, value = operation.machine, at(pack(operation.warp, sources, bits, 1 << lane), lane)
        if text.name == "st" and machine.world.cluster_size < 2:
            machine.log.report("out-of-bounds", [text.instruction], "st.async needs a cluster")
        for place in _deliver(operation, lane, access, pointers, size):
            machine.contents.write(
                *place, size, update(machine.contents.read(*place, size), value) if update else value
            )

    return each_lane(issue)


@decodes("clusterlaunchcontrol.try_cancel")
def try_cancel(text: Text) -> Op:
    """The response holds x, y, z and whether it succeeded, a word each."""
    pointers, access = (text.pointer(0), text.pointer(1)), Access(text.instruction, True, "try_cancel", "async")

    def issue(operation: Operation, lane: int) -> None:
        machine = operation.machine
        answers = machine.world.witness.cancelled[machine.cancelled :]
        machine.cancelled += 1
        response = sum(word << 32 * i for i, word in enumerate((*answers[0], 1))) if answers else 0
        for place in _deliver(operation, lane, access, pointers, 16, text.has("multicast::cluster::all")):
            machine.contents.write(*place, 16, response)

    return each_lane(issue)


@decodes("clusterlaunchcontrol.query_cancel")
def query_cancel(text: Text) -> Op:
    first = next((i for i, m in enumerate(("::y", "::z", "is_canceled"), 1) if text.modifiers[1].endswith(m)), 0)

    def word(index: int) -> Callable[[int], int]:
        return lambda response: response >> 32 * index & ones(32)

    results = [(register, word(first + i)) for i, register in enumerate(text.registers(text.operands[0]))]
    return assign(results, [text.register(text.operands[1])])
