"""Instructions at which the lanes of a warp wait for each other."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce

from fenceproof.launch.registers import registers_at_launch
from fenceproof.oracles.interpret.integers import LOGIC, WORD, reader
from fenceproof.oracles.interpret.lanes import ALL, WARP, Value, at, each, lowest, merge, partition, per_lane
from fenceproof.oracles.interpret.program import Op, Text, decodes
from fenceproof.oracles.interpret.state import Machine, Warp
from fenceproof.oracles.interpret.steps.arithmetic import zeroes

Party = list[tuple[Text, int]]  # each instruction that takes part, with its lanes
Meeting = Callable[[Machine, Warp, Party, int], None]


def whole_warp(text: Text, act: Callable[[Machine, Warp, int], bool | None], full: bool = False) -> Op:
    """An `.aligned` instruction. `act` may hold the warp back by giving False. `full`: no lane may have exited."""

    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        if lanes != warp.live:
            return 0
        if full and lanes != ALL:
            machine.log.report("divergence", [text.instruction], f"only {warp.name(lanes)} take part")
        if warp.strayed:
            machine.log.report("divergence", [text.instruction], "lanes went past it to their exit", doubtful=True)
        if act(machine, warp, lanes) is False:
            return 0
        if text.name in ("wgmma", "setmaxnreg"):
            name = text.name if text.name == "setmaxnreg" else f"wgmma.{text.modifiers[0]}"
            warp.for_warpgroup[name] = warp.for_warpgroup.get(name, (0,))[0] + 1, text.instruction
        warp.worked_alone = 0
        return lanes

    return Op(run=run, gathers=lambda warp, lanes: warp.live)


def by_mask(text: Text, meet: Meeting, mask: int | None = None) -> Op:
    """The live lanes of a mask meet, maybe from several instructions of one opcode. The mask is the last operand."""
    program, opcode = text.program, text.instruction.opcode
    masks = program.register(mask) if mask else text.register(text.operands[-1])
    program.meetings[text.position] = text, masks

    def party_of(warp: Warp, needed: int, members: int) -> Party:
        party = []
        for position, lanes in warp.strands.items():
            other, theirs = program.meetings.get(position, (None, 0))
            if other and other.instruction.opcode == opcode and (here := program.ops[position].enabled(warp, lanes)):
                party += [
                    (other, g & needed) for g, (m,) in partition(here, warp.registers[theirs]) if m & ALL == members
                ]
        return [(other, lanes) for other, lanes in party if lanes]

    def run(machine: Machine, warp: Warp, lanes: int) -> int:
        done = 0
        for group, (members,) in partition(lanes, warp.registers[masks]):
            if group & ~members:
                machine.log.report("divergence", [text.instruction], "a lane is not in its own mask")
            needed = (members | group) & warp.live
            party = [(text, group)] if group == needed else party_of(warp, needed, members & ALL)
            if sum(part for _, part in party) == needed:
                meet(machine, warp, party, needed)
                for other, part in party:
                    if other is text:
                        done |= part
                    else:
                        warp.move(part, other.position, other.position + 1)
        return done

    return Op(
        run=run,
        gathers=lambda warp, lanes: at(warp.registers[masks], lowest(lanes)) & warp.live,
        stuck=lambda *_: ("divergence", []),
    )


def _operand(warp: Warp, party: Party, position: int) -> Value:
    """An operand of whichever instruction each lane is at."""
    value = warp.registers[party[0][0].register(party[0][0].operands[position])]
    for text, lanes in party[1:]:
        value = merge(value, warp.registers[text.register(text.operands[position])], lanes)
    return value


def _give(warp: Warp, party: Party, lanes: int, *results: Value) -> None:
    warp.meet(lanes)
    for text, part in party:
        for register, result in zip(text.registers(text.operands[0]), results, strict=False):
            warp.set(register, result, part)


def _exchange(text: Text, compute: Callable[[Warp, Party, int], tuple[Value, ...]]) -> Op:
    for operand in text.operands:
        text.registers(operand)
    return by_mask(text, lambda machine, warp, party, lanes: _give(warp, party, lanes, *compute(warp, party, lanes)))


@decodes("bar.warp")
def warp_barrier(text: Text) -> Op:
    def meet(machine: Machine, warp: Warp, party: Party, lanes: int) -> None:
        warp.synchronize(lanes, warp.publish(lanes, warp.tick(lanes)))

    return by_mask(text, meet)


@decodes("elect")
def elect(text: Text) -> Op:
    def compute(warp: Warp, party: Party, lanes: int) -> tuple[Value, ...]:
        warp.elections[lowest(lanes)] = warp.now(lanes)
        return lowest(lanes), per_lane(lanes, lambda lane: int(lane == lowest(lanes)))

    return _exchange(text, compute)


def shuffle_source(mode: str, lane: int, b: int, c: int) -> int | None:
    segment = c >> 8 & 31
    first, last = lane & segment, lane & segment | c & 31 & ~segment
    source = {"up": lane - (b & 31), "down": lane + (b & 31), "bfly": lane ^ b & 31, "idx": first | b & 31 & ~segment}
    return source[mode] if (source[mode] >= last if mode == "up" else source[mode] <= last) else None


@decodes("shfl.sync")
def shuffle(text: Text) -> Op:
    def compute(warp: Warp, party: Party, lanes: int) -> tuple[Value, ...]:
        a, b, c = (_operand(warp, party, position) for position in (1, 2, 3))
        sources = [shuffle_source(text.modifiers[1], lane, at(b, lane), at(c, lane)) for lane in range(WARP)]
        taken = [lane if source is None else source for lane, source in enumerate(sources)]
        return per_lane(lanes, lambda i: at(a, taken[i]) & WORD), per_lane(lanes, lambda i: int(sources[i] is not None))

    return _exchange(text, compute)


@decodes("vote.sync")
def vote(text: Text) -> Op:
    def compute(warp: Warp, party: Party, lanes: int) -> tuple[Value, ...]:
        ballot = sum(other.predicate(other.operands[1])(warp) & part for other, part in party)
        outcomes = {"ballot": ballot, "all": ballot == lanes, "any": ballot != 0, "uni": ballot in (0, lanes)}
        return (int(outcomes[text.modifiers[1]]),)

    return _exchange(text, compute)


@decodes("match")
def match(text: Text) -> Op:
    def compute(warp: Warp, party: Party, lanes: int) -> tuple[Value, ...]:
        groups = [group for group, _ in partition(lanes, _operand(warp, party, 1))]
        if text.has("all"):
            return (lanes, 1) if len(groups) == 1 else (0, 0)
        return (per_lane(lanes, lambda lane: next(group for group in groups if group >> lane & 1)),)

    return _exchange(text, compute)


@decodes("redux.sync")
def reduce_lanes(text: Text) -> Op:
    reductions: dict[str, Callable[[int, int], int]] = {**LOGIC, "add": operator.add, "min": min, "max": max}
    combine, number = reductions[text.modifiers[1]], reader(32, text.has("s32"))

    def compute(warp: Warp, party: Party, lanes: int) -> tuple[Value, ...]:
        value = _operand(warp, party, 1)
        return (reduce(combine, (number(at(value, lane)) for lane in each(lanes))) & WORD,)

    return _exchange(text, compute)


@decodes("mma", "wmma.mma", "movmatrix", "wgmma.fence")
def aligned_arithmetic(text: Text) -> Op:
    clear = zeroes(text).compute if text.name in ("mma", "wmma", "movmatrix") else None

    def act(machine: Machine, warp: Warp, lanes: int) -> None:
        warp.meet(lanes)
        if clear:
            clear(warp, lanes)

    return whole_warp(text, act, full=True)


@decodes("setmaxnreg")
def set_register_count(text: Text) -> Op:
    count = text.register(text.operands[0])

    def act(machine: Machine, warp: Warp, lanes: int) -> bool:
        world, wanted = machine.world, at(warp.registers[count], lowest(lanes))
        start = registers_at_launch(world.kernel, world.launch.threads)
        held = sum(w.register_count or start for w in machine.warps_of(warp.cta) if w.live and w is not warp)
        if held + wanted > start * world.warps_per_cta:
            return False
        warp.register_count = wanted
        warp.meet(lanes)
        return True

    return whole_warp(text, act, full=True)
