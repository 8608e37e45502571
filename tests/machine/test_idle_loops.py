"""Threads that have no role in an outer loop."""

from kernels import SYNC, arrive, lines, outcome, repeat, set_up, thread, verify, wait, when

from fenceproof.reductions import Reduction

FROM_TABLE = "mad.wide.u32 %rd1, %i, 4, %rd20; ld.global.u32 %r1, [%rd1];"


def tiles(idle="", after="", length="mov.u32 %r1, %n;", without=()):
    """Threads 0 and 32 take turns in each step of each tile. The others only count the tiles, in %y."""
    turns = "xor.b32 %x, %x, 1;"
    first = thread(0, repeat("%r1", arrive(0), wait(1, "%x"), turns, counter="%j"))
    second = thread(32, repeat("%r1", wait(0, "%x"), arrive(1), turns, counter="%j"))
    body = lines(set_up(1, 1), repeat("%n", length, first, second, idle, "add.u32 %y, %y, 1;"), SYNC, after)
    return verify("fast", body, threads=96, n=(0, 1000), without=[Reduction.TRIES, *without], seconds=20)


def test_they_leave_it_at_once(steps_of):
    assert 2 * steps_of(lambda: tiles(length=FROM_TABLE)) < steps_of(
        lambda: tiles(length=FROM_TABLE, without=[Reduction.IDLE_LOOPS])
    )


def test_a_role_in_a_later_iteration_keeps_them_in():
    late = when("%tid_", "ge", 64, when("%i", "eq", 3, "st.shared.u32 [{}], %tid_;"))
    assert outcome(tiles(idle=late.format("%data"))) == "data-race"
    assert outcome(tiles(idle=late.format("%mine"))) == "proved"


def test_so_does_a_count_that_they_use_later():
    store = when("%tid_", "ge", 64, when("%y", "eq", 3, "st.shared.u32 [{}], %tid_;"))
    assert outcome(tiles(after=store.format("%data"))) == "data-race"
    assert outcome(tiles(after=store.format("%mine"))) == "proved"
