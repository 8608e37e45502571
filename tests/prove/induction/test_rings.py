"""States are equal up to a turn of a ring only where the kernel does the same at every position."""

import re

import pytest
from kernels import INIT_FENCE, PROXY_FENCE, SYNC, lines, load, outcome, thread, verify, when

from fenceproof.analyze import Kernel
from fenceproof.machine.rings.ring import Ring
from fenceproof.machine.state.tables import TABLES
from fenceproof.prove import engine
from fenceproof.prove.induction.marks import Induction
from fenceproof.reductions import Reduction
from fenceproof.terms.turns import turn_symbol

STAGES = 5
FULL, EMPTY, BUFFERS = 0, 128, 1024  # offsets in %data
PLACE = "mad.lo.u32 %bar, %stage, 8, %data; mad.lo.u32 %slot, %stage, 128, %data;"


def wait(offset, label):
    return f"{label}: mbarrier.try_wait.parity.shared.b64 %ok, [%bar+{offset}], %parity; @!%ok bra {label};"


def loop(label, count, *body):
    counter = f"%{label}_count"
    repeats = f"add.u32 {counter}, {counter}, 1; setp.lt.u32 %ok, {counter}, {count}; @%ok bra {label};"
    return lines(f".reg .b32 {counter}; mov.u32 {counter}, 0; {label}:", *body, repeats)


def step(stages):
    wraps = f"add.u32 %next, %stage, 1; setp.eq.u32 %wraps, %next, {stages}; selp.u32 %lap, 1, 0, %wraps;"
    return f"{wraps} selp.u32 %stage, 0, %next, %wraps; xor.b32 %parity, %parity, %lap;"


def jump(stages, count="%n"):
    """Moves the cursor on from where the tile began, by a division."""
    laps = f"add.u32 %sum, %first, {count}; div.u32 %laps, %sum, {stages}; and.b32 %odd, %laps, 1;"
    return f"{laps} rem.u32 %stage, %sum, {stages}; xor.b32 %parity, %began, %odd;"


def ring(
    stages=STAGES, place=PLACE, fence=PROXY_FENCE, after_tile="", after_read="", at_end="", readers=lambda stage: 32
):
    """A persistent kernel: warp 1 fills a ring with bulk copies, and warp 0, which comes after its join, reads it."""
    inits = [
        f"mbarrier.init.shared.b64 [%data+{FULL + 8 * k}], 1;"
        f"mbarrier.init.shared.b64 [%data+{EMPTY + 8 * k}], {readers(k)};"
        for k in range(stages)
    ]
    copy = f"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%slot+{BUFFERS}], [%buffer], 128"
    fill = f"mbarrier.arrive.expect_tx.shared.b64 _, [%bar+{FULL}], 128; {copy}, [%bar+{FULL}];"
    read = f"mad.lo.u32 %word, %tid_, 4, %slot; ld.shared.u32 %y, [%word+{BUFFERS}];"
    release = f"mbarrier.arrive.shared.b64 _, [%bar+{EMPTY}];"
    produce = loop("produce", "%n", place, wait(EMPTY, "empty"), fill, step(stages))
    consume = loop("consume", "%n", place, wait(FULL, "full"), read, fence, release, step(stages))
    remember = "mov.u32 %first, %stage; mov.u32 %began, %parity;"
    return lines(
        ".reg .b32 %stage, %parity, %bar, %slot, %first, %began, %tiles, %next, %lap, %sum, %laps, %odd, %word;",
        ".reg .pred %wraps;",
        "mov.u32 %stage, 0; mov.u32 %parity, 0; mov.u32 %tiles, %nctaid.x;",
        thread(0, *inits, INIT_FENCE),
        SYNC,
        thread(32, "mov.u32 %parity, 1;", loop("fills", "%tiles", remember, produce, after_tile)),
        when("%tid_", "lt", 32, loop("reads", "%tiles", consume, after_read), at_end),
    )


def answer(body, without=()):
    """With no tries, only the induction can find a fault."""
    return outcome(verify("fast", body, threads=64, grid=None, n=(1, 1000), without=[Reduction.TRIES, *without]))


@pytest.fixture
def states(monkeypatch):
    """Counts those that a proof goes through."""
    seen, is_covered = [], Induction.is_covered

    def counted(self, lineage, *more):
        if not self.run.stays_in_loops:
            seen.append(lineage.turning)
        return is_covered(self, lineage, *more)

    monkeypatch.setattr(Induction, "is_covered", counted)
    return seen


def turned(states):
    return {ring.period for turning in states for ring in turning}


@pytest.mark.parametrize("after_tile", ["", jump(STAGES)], ids=["steps", "jumps"])
def test_a_turning_ring_needs_fewer_states(states, after_tile):
    assert answer(ring(after_tile=after_tile)) == "proved"
    turning = len(states)
    assert any(states)
    states.clear()
    assert answer(ring(after_tile=after_tile), [Reduction.ROTATION]) == "proved"
    assert 2 * turning < len(states)


@pytest.mark.parametrize(("fence", "expected"), [(PROXY_FENCE, "proved"), ("", "proxy-race")])
def test_the_ring_of_a_single_loop_turns_once_its_proof_is_long(states, monkeypatch, fence, expected):
    body = re.sub(r"@%ok bra (fills|reads);", "", ring(fence=fence))
    assert answer(body) == expected
    assert not any(states)
    monkeypatch.setattr(engine, "_STEPS_WITHOUT_RINGS", 10)
    assert answer(body) == expected
    assert expected != "proved" or turned(states) == {2 * STAGES}


def test_a_ring_turns_through_a_table_that_the_lanes_hold(states):
    looked_up = "mad.lo.u32 %x, %tid_, 128, %data; shfl.sync.idx.b32 %slot, %x, %stage, 31, -1;"
    assert answer(ring().replace(f"{PLACE}\nfull", f"{PLACE} {looked_up}\nfull")) == "proved"
    assert turned(states) == {2 * STAGES}


def at_stage(stage, changed):
    """An address that is off at one stage alone."""
    return f"{PLACE} setp.eq.u32 %ok, %stage, {stage}; selp.u32 %x, -128, 0, %ok; add.u32 {changed}, {changed}, %x;"


def last_slot(stage):
    """A read after the loops, of the slot that was read last if the ring has stopped at `stage`, else of nothing."""
    return when("%stage", "eq", stage, f"ld.shared.u32 %y, [%data+{BUFFERS + 128 * STAGES}]; st.global.u32 [%own], %y;")


ONE_POSITION = {
    "two stages share a buffer": (ring(place=at_stage(4, "%slot")), "data-race or proxy-race"),
    "one stage has no fence": (ring(fence=when("%stage", "ne", 4, PROXY_FENCE)), "proxy-race"),
    "one parity has no fence": (ring(fence=when("%parity", "eq", 0, PROXY_FENCE)), "proxy-race"),
    "one barrier awaits too many": (ring(readers=lambda stage: 32 + (stage == 4)), "arrival-mismatch or deadlock"),
    "a jump misses by a lap": (
        ring(after_tile=lines("add.u32 %i, %n, 5;", jump(STAGES, "%i"))),
        "phase-race or deadlock",
    ),
    "a jump misses for one count": (
        ring(after_tile=lines("setp.eq.u32 %ok, %n, 77; selp.u32 %i, 78, %n, %ok;", jump(STAGES, "%i"))),
        "deadlock or phase-race",
    ),
    "the end is faulty at one stage": (ring(at_end=last_slot(3)), "uninitialized or data-race"),
}


@pytest.mark.parametrize("name", ONE_POSITION)
def test_a_fault_at_one_position_is_found(name):
    body, kinds = ONE_POSITION[name]
    assert set(answer(body).split(", ")) <= set(kinds.split(" or "))


@pytest.mark.parametrize(
    "body",
    [
        ring(place=at_stage(0, "%slot")),
        ring(fence=when("%stage", "ne", STAGES, PROXY_FENCE)),
        ring(at_end=last_slot(STAGES)),
    ],
    ids=["uneven buffers", "a test of the stage", "an end that tests the stage"],
)
def test_their_twins_are_proved(body):
    assert answer(body) == "proved"


def test_each_table_of_a_state_is_turned_or_holds_no_place_in_a_ring():
    turned = {"mbarriers", "written", "cells", "maps", "tmem", "inits_seen"}
    cleared = {"maybe_written", "recent", "copying", "counters"}
    placeless = {"rounds", "clusters", "registers", "issued", "unwritten"}
    only_without_rings = {"flags", "phases", "rows", "shifts", "listed", "earlier", "stained"}
    assert set(TABLES) <= turned | cleared | placeless | only_without_rings


def test_a_ring_of_the_outer_loop_turns_too(states):
    """It has a stage for each tile, and its two roles follow each other in the code."""

    def outer(offset, label, then):
        place = "mad.lo.u32 %bar, %outer, 8, %data;"
        wraps = "add.u32 %next2, %outer, 1; setp.eq.u32 %wraps2, %next2, 7; selp.u32 %lap2, 1, 0, %wraps2;"
        moves = "selp.u32 %outer, 0, %next2, %wraps2; xor.b32 %turns, %turns, %lap2;"
        arrive = f"mbarrier.arrive.shared.b64 _, [%bar+{then}];"
        return lines(place, wait(offset, label).replace("%parity", "%turns"), arrive, wraps, moves).replace(
            "%bar", "%bar2"
        )

    inits = (
        f"mbarrier.init.shared.b64 [%data+{256 + 8 * k}], 1; mbarrier.init.shared.b64 [%data+{384 + 8 * k}], 32;"
        for k in range(7)
    )
    body = ring(after_tile=outer(384, "free", 256), after_read=outer(256, "ready", 384))
    start = ".reg .b32 %outer, %turns, %next2, %lap2, %bar2; .reg .pred %wraps2; mov.u32 %outer, 0;"
    assert answer(lines(start, "shr.u32 %turns, %tid_, 5;", thread(0, *inits), body)) == "proved"
    assert turned(states) == {2 * STAGES, 14}


def test_a_parity_that_counts_on_is_its_lowest_bit(states):
    counting = ring().replace("xor.b32 %parity, %parity, %lap;", "add.u32 %parity, %parity, %lap;")
    assert (answer(counting), turned(states)) == ("proved", {2 * STAGES})


def test_the_other_bits_of_a_parity_are_kept_where_they_are_read():
    third_lap = when("%parity", "eq", 2, "st.shared.u32 [%data+4096], %tid_;")
    counting = ring(at_end=third_lap).replace("xor.b32 %parity, %parity, %lap;", "add.u32 %parity, %parity, %lap;")
    assert answer(counting) == "data-race"


@pytest.mark.parametrize("lies_ahead", [True, False])
def test_code_that_names_one_stage_bounds_a_ring_and_drops_it_only_when_met_again(lies_ahead):
    refused = Ring(turn_symbol(0, 2), set(), lies_ahead=lambda group: lies_ahead)
    node = next(iter(Kernel(*load(SYNC)[1:]).flow.nodes))
    refused.refuse(node, None)
    assert (node in refused.starts_after, node in refused.ends_at) == (lies_ahead, not lies_ahead)
    assert not refused.is_dropped
    refused.refuse(node, None)
    assert refused.is_dropped
