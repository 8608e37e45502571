"""Loops over pieces of work: what the search keeps from one to the next, and how their producers keep in step."""

import kernels
from kernels import COMMIT, PROXY_FENCE, SYNC, lines, outcome, repeat, set_up, thread, verify, when

from fenceproof.prove.driver import Driver
from fenceproof.prove.search import Search
from fenceproof.reductions import Reduction

ANY_SIZE = {"grid": None, "n": (1, 1 << 20)}
ROWS = "mad.lo.u32 %r10, %tid_, 16, %data; xor.b32 %r11, %tid_, 32; mad.lo.u32 %r11, %r11, 16, %data;"


def proof(*parts, threads=64, **launch):
    return verify("fast", lines(*parts), without=[Reduction.TRIES], threads=threads, seconds=20, **ANY_SIZE, **launch)


def multistage(stages=3, barrier=SYNC):
    """Each tile takes as many steps as its entry in a table says, and starts at the first stage again."""
    copy = "add.u32 %r1, %r10, %r3; cp.async.cg.shared.global [%r1], [%rd20], 16; cp.async.commit_group;"
    use = "add.u32 %r2, %r11, %r3; ld.shared.u32 %y, [%r2];"
    turn = f"add.u32 %r3, %r3, 1024; setp.eq.u32 %p1, %r3, {1024 * stages}; selp.b32 %r3, 0, %r3, %p1;"
    steps = repeat("%r4", copy, "cp.async.wait_group 0;", SYNC, use, turn, counter="%j")
    first = (f"cp.async.cg.shared.global [%r10+{1024 * stage}], [%rd20], 16;" for stage in range(stages))
    fill = lines(*first, "cp.async.wait_all;")
    return lines(fill, "mov.u32 %r3, 0; mad.wide.u32 %rd1, %i, 4, %rd20; ld.global.u32 %r4, [%rd1];", steps, barrier)


def tiles(body, advance="add.u32 %i, %i, 1; bra tile;"):
    return lines(ROWS, "mov.u32 %i, 0; tile:", body, "setp.ge.u32 %p2, %i, %n; @%p2 ret;", advance)


def test_sides_that_meet_at_the_head_of_a_loop_make_one_round(steps_of):
    test = "setp.lt.u32 %p3, %r4, 7; add.u32 %i, %i, 1;"
    apart = tiles(multistage(), f"{test} @%p3 bra tile; add.u32 %i, %i, 5; bra tile;")
    joined = tiles(multistage(), f"{test} @%p3 bra on; add.u32 %i, %i, 5; on: mov.u32 %x, 0; bra tile;")
    assert steps_of(lambda: proof(apart)) == steps_of(lambda: proof(joined))


def test_a_race_across_such_a_meeting_is_found():
    advance = "setp.lt.u32 %p3, %r4, 7; add.u32 %i, %i, 1; @%p3 bra tile; add.u32 %i, %i, 5; bra tile;"
    assert outcome(proof(tiles(multistage(barrier=""), advance))) == "data-race"


def test_copies_and_reads_that_all_know_of_do_not_tell_tiles_apart(steps_of):
    few, many = (steps_of(lambda stages=stages: proof(tiles(multistage(stages)))) for stages in (3, 7))
    assert many < 2 * few


def role(first, body):
    """The warp of that thread has two stages and a parity of its own."""
    start = "and.b32 %r6, %tid_, 96; mov.u32 %r1, 0; mov.u32 %r2, 0;"
    return lines(start, when("%r6", "eq", first, repeat("%n", body)))


def wait(barrier, parity):
    address = f"mad.lo.u32 %r3, %r1, 32, %data; add.u32 %r3, %r3, 4096; xor.b32 %x, %r2, {parity};"
    return f"{address} {{ again: mbarrier.try_wait.parity.shared.b64 %ok, [%r3+{8 * barrier}], %x; @!%ok bra again; }}"


def two_producers(prologue, stages=4, fence=PROXY_FENCE):
    """One fills a tile with bulk copies, the first few in a loop of their own. The other adds scales by `cp.async`."""
    counts = [(32 * stage + 8 * k, n) for stage in range(stages) for k, n in enumerate((1, 32, 32))]
    inits = thread(0, *(f"mbarrier.init.shared.b64 [%data+{4096 + at}], {n};" for at, n in counts))
    turn = f"add.u32 %r1, %r1, 1; setp.eq.u32 %p1, %r1, {stages}; selp.b32 %r1, 0, %r1, %p1; @%p1 xor.b32 %r2, %r2, 1;"
    places = "mad.lo.u32 %r4, %r1, 256, %data; mov.u32 %r5, %laneid; mad.lo.u32 %r5, %r5, 4, %r4;"
    copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%r4], [%rd20], 128, [%r3];"
    fill = lines(wait(2, 1), places, "mbarrier.arrive.expect_tx.shared.b64 _, [%r3], 128;", copy, turn)
    small = "cp.async.ca.shared.global [%r5+128], [%rd20], 4; cp.async.mbarrier.arrive.noinc.shared.b64 [%r3+8];"
    use = "ld.shared.u32 %y, [%r5]; ld.shared.u32 %y, [%r5+128];"
    consume = lines(wait(0, 0), wait(1, 0), places, use, fence, "mbarrier.arrive.shared.b64 _, [%r3+16];", turn)

    def steps(label, first, end, body):
        again = f"add.u32 %j, %j, 1; setp.ne.u32 %p2, %j, {end}; @%p2 bra {label};"
        return lines(f"mov.u32 %j, {first}; {label}:", body, again)

    loads = steps("rest", prologue, "%r7", fill)
    loads = lines(f"min.u32 %r8, %r7, {prologue};", steps("first", 0, "%r8", fill), loads) if prologue else loads
    return lines(
        "and.b32 %r7, %cta, 1023; add.u32 %r7, %r7, 9;",
        inits,
        set_up(1, sync=lines(PROXY_FENCE, SYNC)),
        when("%tid_", "le", 64, role(64, loads)),
        role(32, steps("scale", 0, "%r7", lines(wait(2, 1), places, small, turn))),
        role(0, steps("use", 0, "%r7", consume)),
    )


def test_a_producer_of_small_copies_runs_only_when_it_is_needed(steps_of):
    short, long = (steps_of(lambda stages=stages: proof(two_producers(0, stages), threads=96)) for stages in (4, 8))
    assert long < 1.3 * short


def test_a_producer_gains_no_step_on_another_where_its_prologue_ends(steps_of):
    plain, split = (steps_of(lambda first=first: proof(two_producers(first), threads=96)) for first in (0, 6))
    assert split < 1.2 * plain


def test_a_missing_fence_between_such_roles_is_found():
    assert outcome(proof(two_producers(6, fence=""), threads=96)) == "proxy-race"


def test_a_short_prologue_is_counted_through_without_a_fork(monkeypatch):
    forks, fork = set(), Search._fork
    monkeypatch.setattr(Search, "_fork", lambda *args: (forks.add(args[0]._node(args[1])), fork(*args))[1])
    body = two_producers(6)
    assert outcome(proof(body, threads=96)) == "proved"
    text = kernels.load(body, threads=96)[0].text
    branches = {text[slice(*node.instruction.span)] for node in forks}
    assert "@%p2 bra scale;" in branches
    assert "@%p2 bra first;" not in branches


def commits_twice(first, second):
    """Thread 0 waits on barrier 0 only before it commits. Warp 1 waits on barrier 1, and then goes on for a while."""
    parity = "and.b32 %r1, %i, 1; xor.b32 %r2, %r1, 1;"
    commits = (COMMIT.replace("[%bars]", f"[%bars+{8 * barrier}]") for barrier in (first, second))
    issue = thread(0, repeat("%n", parity, kernels.wait(0, "%r2"), kernels.wait(2, "%r2"), *commits))
    linger = repeat("%cta", "bar.sync 1, 32;", counter="%j")
    drain = when("%tid_", "ge", 32, repeat("%n", parity, kernels.wait(1, "%r1"), kernels.arrive(2), linger))
    return proof(set_up(1, 1, 32), issue, drain, target="sm_100a")


def test_a_role_that_never_asks_about_a_commit_may_still_tell_the_exit(monkeypatch):
    asked, grant = [], Driver.grant
    monkeypatch.setattr(Driver, "grant", lambda driver, more: (asked.append(more), grant(driver, more))[1])
    assert outcome(commits_twice(0, 1)) == "proved"
    assert [more.parts().keys() for more in asked][-1:] == [{"without"}]
    assert commits_twice(1, 0).verdict != "proved"
