"""Seeded random programs. Each starts as a correct protocol; most then get a change or two, which may be harmless."""

from copy import deepcopy
from dataclasses import replace
from itertools import count
from random import Random

from differential import statements as s
from differential.dice import Dice
from differential.families import barriers, flags, memory, rings, tensors
from differential.programs import LONG, Nest

CHANGED = 0.72  # the share of programs that get a change, chosen so that about half stay correct
FAMILIES = {
    rings.ring: 19,
    rings.persistent: 5,
    rings.early_tries: 8,
    rings.cluster: 4,
    rings.soup: 9,
    barriers.named_barriers: 4,
    barriers.prefetch: 3,
    barriers.store_back: 3,
    flags.flags: 5,
    flags.polling: 6,
    flags.lock: 2,
    flags.stop_flag: 4,
    flags.tickets: 5,
    memory.pointers: 6,
    memory.same_values: 5,
    tensors.tensor_ring: 4,
    tensors.round_trip: 2,
    tensors.wgmma_ring: 3,
    tensors.wgmma_alone: 3,
}
CONDITIONS = (
    "setp.eq.u32 %p, %pick, 1;",
    "setp.eq.u32 %p, %i, 0;",
    "setp.eq.u32 %p, %i, 1;",
    "setp.ne.u32 %p, %tile, 0;",
    "setp.eq.u32 %p, %role, 1;",
)


def _places(program):
    return [(block, index) for block in program.blocks() for index in range(len(block))]


def _disturb(program, dice):
    """Drops, repeats, moves or guards one statement. A move may take it into a nest or out of one."""
    places = _places(program)
    nests = [(block, index) for block, index in places if isinstance(block[index], Nest)]
    change = dice.choice(
        ("drop", "drop", "drop", "repeat", "swap", "swap", "swap", "guard", *["nest"] * 3 * bool(nests))
    )
    block, index = dice.choice(nests if change == "nest" else places)
    if change == "repeat":
        block.insert(index, deepcopy(block[index]))
    elif change == "drop":
        del block[index]
    elif change == "swap":
        block.insert(max(index - 1, 0), block.pop(index))
    elif change == "guard":
        block[index] = s.unless(dice.choice(CONDITIONS), block[index])
    elif index + 1 < len(block) and dice.random() < 0.7:
        block[index].body.append(block.pop(index + 1))
    elif block[index].body:
        block.insert(index + 1, block[index].body.pop())


def _vary(program, dice):
    """Changes that keep a correct program correct, whatever its family."""
    if "%buf" in str(program.roles) and program.cluster == 1 and dice.flip(0.12):
        program.setup.insert(0, memory.choose_stages(dice))
    if any(role.loop for role in program.roles) and not program.tiles and program.trips[1] > 1 and dice.flip(0.15):
        most = program.trips[1] // 2
        program.trips, program.tiles = (min(program.trips[0], most), most), (dice.choice((0, 2)), 2)
    program.fresh = dice.flip(0.75)
    return program


def build(family, dice):
    return _vary(family(dice), dice)


def generate(seed, families=FAMILIES):
    dice = Random(f"changes {seed}")
    (family,) = dice.choices(list(families), [FAMILIES[family] for family in families])
    changes = dice.choice((1, 1, 1, 2)) if family is not rings.soup and dice.random() < CHANGED else 0
    wrong_choices, counter = sum(dice.random() < 0.5 for _ in range(changes)), Dice(seed)
    family(counter)
    program = build(family, Dice(seed, [dice.randrange(counter.calls) for _ in range(wrong_choices)]))
    for _ in range(changes - wrong_choices):
        _disturb(program, dice)
    return program


def long_loops(seed):
    """Up to 1,000 tiles of up to 1,000 iterations, for which the fast engine has reductions of its own."""
    looping = rings.ring, rings.persistent, rings.early_tries, rings.cluster, barriers.named_barriers, barriers.prefetch
    programs = (generate(f"{seed} {attempt}", looping) for attempt in count())
    # Such loops would leave a named buffer, and their bulk stores would meet.
    program = next(program for program in programs if "bulk.global" not in program.ptx)
    return replace(program, trips=(0, LONG), tiles=(0, LONG), named=False)
