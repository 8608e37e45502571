"""Collectives among some lanes of a warp. With a path for each set of lanes, no proof here would end."""

import pytest
from kernels import SYNC, SYNC_WARP, lines, outcome, repeat, spin, thread, verify, when
from twins import Twins

from fenceproof.reductions import Reduction

MANY_WARPS = {"threads": 512, "n": (0, 1 << 20), "seconds": 20}
DATUM = "ld.global.u32 %r1, [%own+4096];"
SYNC_TILE = "bar.warp.sync %r5;"
WRITE = "st.shared.u32 [%mine], %tid_;"
OWN_TILE = "and.b32 %r4, %tid_, 24; mov.u32 %r5, 255; shl.b32 %r5, %r5, %r4;"


def shuffle(mask):
    return f"shfl.sync.bfly.b32 %y, %r1, 1, 31, {mask};"


def voters(test, type):
    vote = f"setp.gt.{type} %p1, %r1, 0; setp.{test}.{type} %p2, %r1, 0; vote.sync.ballot.b32 %r5, %p1, -1;"
    return lines(
        DATUM,
        vote.replace(", 0;", ", 0f00000000;" if type == "f32" else ", 0;"),
        "@%p2 bra on;",
        shuffle("%r5"),
        "on:",
        SYNC,
    )


def if_data(team, *body):
    address = f"div.u32 %r2, %tid_, {team}; mad.wide.u32 %rd1, %r2, 4, %buffer; ld.global.u32 %r2, [%rd1+4096];"
    return lines(OWN_TILE, address, when("%r2", "ne", 0, *body), SYNC)


def read(partner):
    return f"xor.b32 %r3, %mine, {4 * partner}; ld.shared.u32 %y, [%r3]; add.u32 %x, %x, %y;"


def exchange(partner):
    return lines(SYNC_TILE, read(partner), "st.global.u32 [%own], %x;")


def rows(team, *body):
    """Each team takes every 16th of as many rows as data say."""
    start = f"ld.global.u32 %r6, [%buffer+4096]; and.b32 %r6, %r6, 1023; div.u32 %i, %tid_, {team};"
    again = "add.u32 %i, %i, 16; setp.lt.u32 %p1, %i, %r6; @%p1 bra row;"
    return lines(OWN_TILE, start, "and.b32 %r7, %tid_, 31;", when("%i", "lt", "%r6", "row:", *body, again), SYNC)


def shrinking_mask(vote):
    """Each lane has its own count of rounds, and those that stay vote on the next mask."""
    start = "and.b32 %r1, %r1, 7; mov.u32 %i, 0; setp.lt.u32 %p1, %i, %r1; vote.sync.ballot.b32 %r5, %p1, -1;"
    again = f"add.u32 %i, %i, 1; setp.lt.u32 %p2, %i, %r1; setp.{vote}.u32 %p3, %i, %r1;"
    again += "vote.sync.ballot.b32 %r5, %p3, %r5; @%p2 bra round;"
    return lines(DATUM, start, "@!%p1 bra on;", "round:", shuffle("%r5"), again, "on:", SYNC)


def rows_after_exits(meeting):
    """Threads exit as data say. The others loop over a shuffle, and some may meet elsewhere first."""
    return lines(DATUM, when("%r1", "eq", 0, "ret;"), repeat("%n", when("%r1", "eq", 1, meeting), shuffle(-1)))


def teams_of_votes(test):
    """No branch goes by the vote itself, so only the values show who comes."""
    vote = "setp.gt.s32 %p1, %r1, 0; vote.sync.ballot.b32 %r5, %p1, -1; mov.u32 %r6, %lanemask_eq;"
    return lines(DATUM, vote, "and.b32 %r6, %r6, %r5;", when("%r6", test, 0, shuffle("%r5")), SYNC)


TWINS = {
    "tiles that each take their own rows": Twins(
        rows(8, WRITE, SYNC_TILE, read(7), "HERE"), "", SYNC_TILE, "data-race", MANY_WARPS
    ),
    "a mask that shrinks": Twins(shrinking_mask("HERE"), "le", "lt", "divergence or deadlock", MANY_WARPS),
    "the lanes that have not exited": Twins(
        rows_after_exits("HERE"), "vote.sync.any.pred %p1, %ok, -1;", "", "divergence or deadlock",
        {**MANY_WARPS, "threads": 64, "without": [Reduction.TRIES]},
    ),
    "warps that an input sends into a branch": Twins(
        lines(WRITE, SYNC, "shr.u32 %r2, %tid_, 5; mov.u32 %r5, -1;", when("%r2", "lt", "%n", WRITE, "HERE"), SYNC),
        exchange(32), exchange(16), "data-race", MANY_WARPS,
    ),
    "the lanes that voted for a branch": Twins(voters("HERE", "s32"), "lt", "le", "divergence", MANY_WARPS),
    "the same on floats": Twins(voters("HERE", "f32"), "ltu", "leu", "divergence", MANY_WARPS),
    "a condition that splits a tile": Twins(
        if_data("HERE", shuffle("%r5")), "4", "8", "divergence or deadlock", MANY_WARPS
    ),
    "lanes of a tile that exchange values": Twins(
        lines(WRITE, SYNC, if_data(8, WRITE, "HERE")), exchange(8), exchange(7), "data-race", MANY_WARPS
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TWINS)
def test_the_fault_is_found_and_its_twin_is_proved(name):
    TWINS[name].check()


def test_the_lanes_that_match_all_come():
    body = lines(DATUM, "match.any.sync.b32 %r5, %r1, -1; redux.sync.add.u32 %y, %r1, %r5;", SYNC)
    assert outcome(verify("fast", body, **MANY_WARPS)) == "proved"


def test_a_tile_does_not_order_what_it_may_skip():
    body = lines(WRITE, OWN_TILE, if_data(8, SYNC_TILE).removesuffix(SYNC), exchange(1).removeprefix(SYNC_TILE))
    assert outcome(verify("fast", body, **MANY_WARPS)) == "data-race"


@pytest.mark.parametrize("meeting", [shuffle(-1), SYNC_TILE], ids=["shuffle", "tile"])
@pytest.mark.parametrize(("turn", "is_proved"), [(32, True), (1, False)])
def test_only_a_barrier_of_the_whole_warp_keeps_the_stores_of_a_loop_in_step(meeting, turn, is_proved):
    """The lanes turn round their warp's words, so those of one iteration never collide."""
    word = f"shr.u32 %r2, %i, 4; mad.lo.u32 %r2, %r2, {turn}, %r7; and.b32 %r2, %r2, 31; and.b32 %r3, %tid_, -32;"
    store = when("%i", "ge", 16, word, "add.u32 %r2, %r2, %r3; mad.lo.u32 %r2, %r2, 4, %data; st.shared.u32 [%r2], %i;")
    result = verify("fast", rows(32, store, meeting), **MANY_WARPS | {"seconds": 3}, without=[Reduction.TRIES])
    assert (result.verdict == "proved") == is_proved


def test_a_mask_that_votes_chose_is_an_obligation_that_can_be_accepted():
    _, claim = verify("fast", teams_of_votes("ne"), **MANY_WARPS | {"seconds": 5}).reasons
    assert claim.cause == "open: just the lanes in its mask come to this instruction"
    accepted = verify("fast", teams_of_votes("ne"), **MANY_WARPS, spec=claim.remedy.partition("\n")[2])
    assert outcome(accepted) == "proved"
    assert outcome(verify("fast", teams_of_votes("eq"), **MANY_WARPS)) == "divergence"


def test_a_fence_for_other_ctas_has_no_cases():
    ticket = thread(0, "red.relaxed.gpu.global.add.u32 [%flags], 1;", spin("ld.relaxed.gpu.global.u32 %x, [%flags];"))
    peek = "ld.relaxed.cta.shared.u32 %y, [%mine]; st.shared.u32 [%mine], %y;"
    body = lines(WRITE, DATUM, when("%r1", "eq", 0, "fence.acq_rel.gpu;"), SYNC, peek, ticket)
    assert outcome(verify("fast", body, **MANY_WARPS, grid=None)) == "proved"


def test_a_wrong_mask_is_not_proved_where_nothing_may_stay_open():
    result = verify("fast", teams_of_votes("eq"), threads=4, seconds=5, without=[Reduction.TRIES, Reduction.GUARDS])
    assert result.verdict != "proved"


@pytest.mark.parametrize(
    ("last", "is_proved"),
    [(SYNC_WARP, True), (SYNC_TILE, False), (f"setp.lt.u32 %p2, %i, 32; @%p2 {SYNC_WARP}", False)],
    ids=["warp", "tile", "predicated"],
)
def test_the_barrier_that_ends_an_iteration_must_be_as_wide_and_as_certain(last, is_proved):
    body = rows(32, WRITE, SYNC_WARP, when("%i", "ge", 16, read(8)), last)
    result = verify("fast", body, **MANY_WARPS | {"seconds": 2}, without=[Reduction.TRIES])
    assert (result.verdict == "proved") == is_proved
