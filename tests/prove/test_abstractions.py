"""Concrete tries, loop summaries, blurring, and the question about two unknown threads."""

import time
from random import Random

import pytest
import support
from faults import READ_OTHER, WRITE, race_if
from kernels import SYNC, SYNC_WARP, arrive, fill, lines, load, outcome, repeat, set_up, thread, verify, wait, when
from twins import Twins

from fenceproof.analyze import Kernel
from fenceproof.model import load_model
from fenceproof.prove.driver import Driver
from fenceproof.prove.engine import Engine
from fenceproof.prove.sampling import Sampler
from fenceproof.prove.verdict import Tally
from fenceproof.reductions import Reduction
from fenceproof.smt import Z3Session

TWO_WARPS = {"threads": 64}
ANY_SIZE = (0, (1 << 31) - 1)
DATUM = "ld.global.u32 %r1, [%own];"
COMMON_DATUM = "ld.global.u32 %r1, [%buffer];"
MIX = "mul.lo.u32 %r1, %r1, 0x9e3779b1; shr.u32 %r2, %r1, 15; xor.b32 %r1, %r1, %r2;"
HASH = lines(MIX, MIX, MIX)


def store_at(index, value="%tid_"):
    return f"mad.lo.u32 %r30, {index}, 4, %data; st.shared.u32 [%r30], {value};"


def strided(name, step, *body):
    """Runs %i from the thread's number up to %n."""
    test = f"mov.u32 %i, %tid_; {name}: setp.ge.u32 %ok, %i, %n; @%ok bra {name}_end;"
    return lines(test, *body, f"add.u32 %i, %i, {step}; bra {name}; {name}_end:")


def butterfly(operation, *distances):
    return lines(*(f"shfl.sync.bfly.b32 %r2, %r1, {d}, 31, -1; {operation} %r1, %r1, %r2;" for d in distances))


TWINS = {
    "a long loop whose last iteration leaves the array": Twins(
        strided("copy", 64, "add.u32 %r1, %i, HERE;", store_at("%r1")),
        "1", "0", "out-of-bounds", TWO_WARPS | {"n": (2040, 2048)},
    ),
    "a stride that is less than the block": Twins(
        strided("copy", "HERE", store_at("%i")), "63", "64", "data-race", TWO_WARPS | {"n": (0, 2048)}
    ),
    "a long loop and a later read of another thread's word": Twins(
        lines(
            fill(8192, 64),
            SYNC,
            strided("copy", 64, store_at("%i")),
            "HERE",
            thread(1, "ld.shared.u32 %y, [%data+4096]; st.global.u32 [%own], %y;"),
        ),
        "", SYNC, "data-race", TWO_WARPS | {"n": (0, 2048)},
    ),
    "a loop that counts down to 0": Twins(
        lines(
            "add.u32 %j, %n, HERE; mov.u32 %i, %tid_; again:",
            store_at("%i"),
            "add.u32 %i, %i, 64; add.s32 %j, %j, -1; setp.ne.u32 %p1, %j, 0; @%p1 bra again;",
        ),
        "1", "0", "out-of-bounds", TWO_WARPS | {"n": (1, 32)},
    ),
    "a counter that doubles is not one that steps": Twins(
        thread(0, "mov.u32 %j, 1;", repeat("%n", store_at("%j"), "add.u32 %j, %j, HERE;")),
        "%j", "1", "out-of-bounds", {"n": (0, 30)},
    ),
    "a hashed index keeps its range": Twins(
        lines(DATUM, HASH, "and.b32 %r1, %r1, HERE;", thread(0, store_at("%r1"))), "4095", "2047", "out-of-bounds", {}
    ),
    "a hashed value keeps which threads agree on it": Twins(
        lines(
            WRITE, "shr.u32 %r1, %tid_, HERE; add.u32 %r1, %r1, %n;", HASH, "and.b32 %r1, %r1, 1;",
            when("%r1", "eq", 0, SYNC), "bar.sync 1;",
        ),
        "4", "5", "divergence", {},
    ),
    "one thread chosen by data": Twins(
        lines(COMMON_DATUM, "shr.u32 %r2, %tid_, HERE;", race_if("%r2", "eq", "%r1")), "1", "0", "data-race", TWO_WARPS
    ),
    "a rotation by data": Twins(
        lines(COMMON_DATUM, "add.u32 %r1, %r1, %tid_; and.b32 %r1, %r1, HERE;", store_at("%r1")),
        "31", "63", "data-race", TWO_WARPS,
    ),
    "a slot of each thread's own, chosen by its data": Twins(
        lines(DATUM, "and.b32 %r1, %r1, 3; mad.lo.u32 %r1, %tid_, HERE, %r1;", store_at("%r1")),
        "3", "4", "data-race", TWO_WARPS,
    ),
    "a write and a read under conditions that exclude each other": Twins(
        lines(WRITE, SYNC, "ld.global.u32 %r5, [%buffer+1024];",
              when("%r5", "lt", 5, WRITE), when("%r5", "ge", "HERE", READ_OTHER)),
        "4", "5", "data-race", TWO_WARPS,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TWINS)
def test_the_fault_is_found_and_its_twin_is_proved(name):
    TWINS[name].check()


def test_a_summary_needs_fewer_states_than_its_loop_has_iterations():
    body, launch = strided("copy", 32, store_at("%i")), {"n": (0, 2048)}
    summarized, followed = verify("fast", body, **launch), verify("fast", body, without=[Reduction.SUMMARIES], **launch)
    assert outcome(summarized) == outcome(followed) == "proved"
    assert summarized.coverage.states < 64 <= followed.coverage.states


@pytest.mark.parametrize("operation", ["add.u32", "max.u32", "add.f32"])
def test_all_lanes_agree_only_after_a_whole_butterfly(operation):
    def answer(*distances):
        return outcome(verify("fast", lines(DATUM, butterfly(operation, *distances), "st.shared.u32 [%data], %r1;")))

    assert answer(16, 8, 4, 2, 1) == "proved"
    assert answer(16, 8, 4, 2) in ("data-race", "proved, data-race")


def test_a_butterfly_of_differences_leaves_the_lanes_apart():
    body = lines(DATUM, butterfly("sub.u32", 16, 8, 4, 2, 1), "st.shared.u32 [%data], %r1;")
    assert outcome(verify("fast", body)) in ("data-race", "proved, data-race")


@pytest.mark.parametrize("operation", ["add.u32", "min.f32"])
def test_the_result_of_redux_is_common_to_a_warp_but_not_to_a_block(operation):
    body = lines(DATUM, f"redux.sync.{operation} %r1, %r1, -1; st.shared.u32 [%data], %r1;", SYNC_WARP)
    assert outcome(verify("fast", body)) == "proved"
    assert outcome(verify("fast", body, **TWO_WARPS)) in ("data-race", "proved, data-race")


def test_a_try_gives_a_size_that_a_launch_would_have():
    """The fault needs many iterations, so a search is slow to come to it."""
    body = repeat("%n", WRITE, SYNC, READ_OTHER, when("%i", "ne", 140, SYNC))
    result = verify("fast", body, n=ANY_SIZE, **TWO_WARPS)
    assert outcome(result) == "data-race"
    assert result.findings[0].inputs["2"] <= 256


def test_a_try_keeps_to_the_ranges_of_the_spec():
    body = repeat("%n", WRITE, SYNC, READ_OTHER, when("%i", "ne", 140, SYNC))
    assert outcome(verify("fast", body, n=(0, 141), **TWO_WARPS)) == "proved"
    assert verify("fast", body, n=(0, 142), **TWO_WARPS).findings[0].inputs == {"2": 142}


@pytest.mark.parametrize(("lanes", "expected"), [((16, 8, 4, 2, 1), "proved"), ((16, 8, 4, 2), "divergence")])
def test_a_butterfly_of_maxima_may_bound_a_loop(lanes, expected):
    steps = (f"shfl.sync.bfly.b32 %r2, %r1, {lane}, 31, -1; max.u32 %r1, %r1, %r2;" for lane in lanes)
    assert outcome(verify("fast", lines(DATUM, *steps, "and.b32 %r1, %r1, 3;", repeat("%r1", SYNC), SYNC))) == expected


def test_one_restart_learns_of_all_the_stores_that_must_be_compared(monkeypatch):
    asked, grant = [], Driver.grant
    monkeypatch.setattr(Driver, "grant", lambda driver, more: (asked.append(more), grant(driver, more))[1])
    stores = (when("%n", "eq", k, f"st.shared.u32 [%data+{4 * k}], %n;", SYNC) for k in range(4))
    assert outcome(verify("fast", lines(*stores), without=[Reduction.TRIES])) == "proved"
    assert [len(more.compared) for more in asked] == [4]


@pytest.mark.parametrize(("bits", "expected"), [(0, "proved, data-race"), (1, "data-race")])
def test_data_that_pass_an_uncomputed_test_are_a_warning_unless_a_try_shows_them_to_differ(bits, expected):
    store = f"popc.b32 %r2, %r1; setp.eq.u32 %p1, %r2, {bits}; @%p1 st.shared.u32 [%data], %r1;"
    assert outcome(verify("fast", lines(DATUM, store))) == expected


def tried(loaded, at_random=False):
    module, entry, launch = loaded
    tally = Tally(module, entry, launch, load_model(), Z3Session(), True, None)
    tries = Engine(Kernel(entry, launch, tally.model), tally, time.monotonic() + 60, frozenset()).tries
    return [fault.finding.kind for _, found in tries.faults(print, at_random) for fault in found]


@pytest.mark.parametrize(("again", "expected"), [("", ["data-race"]), (wait(0), [])], ids=["ignored", "repeated"])
def test_a_try_lets_a_poll_fail(again, expected):
    poll = "mbarrier.try_wait.parity.shared.b64 %p1, [%bars], 0; selp.u32 %y, 1, 0, %p1; st.global.u32 [%own], %y;"
    writer = thread(0, "st.shared.u32 [%data], 1;", arrive(0))
    reader = when("%tid_", "ge", 32, poll, again, "ld.shared.u32 %x, [%data]; st.global.u32 [%own], %x;")
    assert sorted(set(tried(load(lines(set_up(1), writer, reader), threads=64)))) == expected


@pytest.mark.parametrize(("relation", "expected"), [("gt", ["data-race"]), ("eq", [])])
def test_random_tries_give_a_table_of_offsets_a_long_piece(relation, expected):
    length = "ld.global.u32 %r1, [%rd20]; ld.global.u32 %r2, [%rd20+4]; sub.u32 %r3, %r2, %r1;"
    racy = when("%r3", "lt", 4000, when("%r3", relation, 1100, "st.shared.u32 [%data], %tid_;"))
    assert sorted(set(tried(load(lines(length, racy)), at_random=True))) == expected


@pytest.mark.parametrize(("pointer", "expected"), [(0, ["data-race"]), (256, [])])
def test_a_try_also_leaves_an_optional_pointer_null(pointer, expected):
    racy = f"setp.eq.u64 %p1, %rd20, {pointer}; @%p1 st.shared.u32 [%data], %tid_;"
    optional = "setp.eq.u64 %p2, %rd20, 0; @!%p2 ld.global.u32 %y, [%rd20]; st.global.u32 [%own], %y;"
    assert tried(load(lines(optional, racy))) == expected


@pytest.mark.parametrize(
    ("use", "drawn"),
    [
        ("shl.b32 %r1, 1, %r2;", 6),
        ("mov.u32 %r3, %r2; shl.b32 %r1, 1, %r3;", 6),
        ("mov.u32 %r3, %tid.x; mul.hi.u32 %r1, %r3, %r2;", 1 << 31),
        ("mul.hi.u32 %r1, %r2, 1431655766;", 1296),
        ("add.u32 %r1, %r2, 1;", 1296),
    ],
)
def test_a_try_gives_a_parameter_a_value_that_suits_its_use(use, drawn):
    text = support.kernel_text(f"ld.param.u32 %r2, [bits]; {use}", params=".param .u32 bits")
    _, entry, launch = support.load(text)
    sample = Sampler(Kernel(entry, launch)).draw(iter([1296]), None, 0, Random(0))
    assert sample.values == {(0, 0): (4, drawn)}


def test_guards_on_a_size_do_not_fork_for_every_row():
    rows = (
        f"shr.u32 %r1, %tid_, 4; add.u32 %r1, %r1, {2 * row};"
        + when("%r1", "lt", "%n", f"st.shared.u32 [%mine+{128 * row}], 1;")
        + when("%r1", "ge", "%n", f"st.shared.u32 [%mine+{128 * row}], 0;")
        for row in range(32)
    )
    read = "ld.shared.u32 %y, [%mine+3968]; st.global.u32 [%own], %y;"
    assert verify("fast", lines(*rows, SYNC, read), n=(0, 64)).coverage.states < 32


def test_a_try_follows_the_stores_that_an_atomic_adds_to(monkeypatch):
    """Else every thread would draw the same rank, and the interpreter would have to refute their race."""
    monkeypatch.setattr("fenceproof.prove.verdict.Tally._doubt", lambda *_: pytest.fail("a try shows a fault"))
    rank = "st.shared.u32 [%mine], %tid_; atom.shared.add.u32 %r1, [%mine], 1; mad.lo.u32 %r1, %r1, 4, %data;"
    assert verify("fast", rank + "st.shared.u32 [%r1+1024], %tid_;").verdict != "violated"


@pytest.mark.parametrize(("flag", "expected"), [(0, ["data-race"]), (2, [])])
def test_a_try_also_gives_each_flag_the_value_false(flag, expected):
    racy = (
        f"ld.param.u8 %r1, [flag]; setp.eq.u32 %p1, %r1, {flag}; mov.u32 %r2, %tid.x; @%p1 st.shared.u32 [word], %r2;"
    )
    text = support.kernel_text(f".shared .u32 word; {racy}", params=".param .u8 flag")
    assert tried(support.load(text)) == expected
