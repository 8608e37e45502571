"""Proofs for every trip count, and what they say about the launches that they cover."""

import time

import pytest
import support
from counted_ring import Ring, tiles, times
from kernels import PROXY_FENCE, SYNC, SYNC_WARP, lines, load, outcome, repeat, thread, verify, when
from twins import Twins

from fenceproof.analyze import Kernel, Precision, build_program
from fenceproof.model import load_model
from fenceproof.prove import verify_kernel
from fenceproof.prove.driver import Driver
from fenceproof.prove.small_inputs import SIZES_ARE_MODERATE

LONG = {"threads": 64, "n": (0, 1 << 20)}
MEET = "barrier.sync 1, 64;"
RACE = "st.shared.u32 [%data], %tid_;"


def loaded(offset):
    return lambda step: lines(
        f"ld.global.u32 %r11, [%buffer+{offset}]; and.b32 %r11, %r11, 65535;", repeat("%r11", step)
    )


def in_one_loop(*last):
    """One loop over all steps, in which a counter that wraps tells where a tile ends."""
    wrap = "setp.eq.u32 %p5, %r12, %r13; add.u32 %r12, %r12, 1; selp.u32 %r12, 0, %r12, %p5;"
    start = "ld.global.u32 %r13, [%buffer+512]; mov.u32 %r12, 0;"
    return lambda step: lines(start, repeat("%n", step, when("%r12", "eq", "%r13", *last), wrap))


def stores_of_tile(pending):
    """Four, through three stages that go on from where the last tile left off."""
    stage = "mad.lo.u32 %r16, %r14, 128, %mine; st.shared.u32 [%r16+1024], %y; mad.lo.u32 %r17, %r14, 128, %data;"
    copy = "cp.async.bulk.global.shared::cta.bulk_group [%rd20], [%r17+1024], 128; cp.async.bulk.commit_group;"
    store = thread(0, copy, f"cp.async.bulk.wait_group.read {pending};")
    advance = "add.u32 %r14, %r14, 1; setp.eq.u32 %p6, %r14, 3; selp.u32 %r14, 0, %r14, %p6;"
    each = repeat(4, stage, PROXY_FENCE, SYNC_WARP, store, SYNC_WARP, advance, counter="%r15")
    last = "add.u32 %r18, %i, 1;" + when("%r18", "eq", "%n", "cp.async.bulk.wait_group 0;")
    return lines("shl.b32 %r14, %i, 2; rem.u32 %r14, %r14, 3;", each, last)


def quotient(choose_first):
    """A fast division by one of two numbers. A compiler may choose the operands, or among the results."""
    operands = (f"ld.global.u32 %r{12 + k}, [%buffer+{512 + 4 * k}];" for k in range(5))
    start = lines(*operands, "setp.lt.u32 %p5, %n, %r12;")

    def divide(result, magic, shift):
        high = f"mul.hi.u32 %r17, %n, {magic}; sub.u32 %r18, %n, %r17; shr.u32 %r18, %r18, 1; add.u32 %r17, %r17, %r18;"
        return lines(high, f"shr.u32 {result}, %r17, {shift};")

    chosen = "selp.u32 %r13, %r13, %r15, %p5; selp.u32 %r14, %r14, %r16, %p5;" + divide("%r11", "%r13", "%r14")
    both = divide("%r11", "%r13", "%r14") + divide("%r19", "%r15", "%r16") + "selp.u32 %r11, %r11, %r19, %p5;"
    count = "mad.lo.u32 %r11, %r11, 3, %n; and.b32 %r11, %r11, 65535;" + " HERE" * choose_first
    return lambda step: lines(start, chosen if choose_first else both, count, repeat("%r11", step))


def assuming(*relations):
    return {**LONG, "spec": f"assume = {list(relations)}"}


TWINS = {
    **{
        f"a ring of {depth} with no fence": Twins(
            Ring(depth).kernel(times("%n"), times("%n"), "HERE"), "", PROXY_FENCE, "proxy-race", LONG
        )
        for depth in (2, 3, 4, 5)
    },
    "tiles whose steps do not divide the ring": Twins(
        Ring(3).kernel(tiles("%n", 2), tiles("%n", "HERE")), "3", "2", "deadlock", LONG
    ),
    "tiles of any length": Twins(
        Ring(2).kernel(tiles("%n", "%n"), tiles("%n", "%n"), "HERE"),
        "",
        PROXY_FENCE,
        "proxy-race",
        {**LONG, "n": (0, 1000)},
    ),
    "a count that is reset for each tile": Twins(
        Ring(2).kernel(tiles("%n", 3), lambda step: repeat("%n", "HERE", repeat(3, step, counter="%j"))),
        "mov.u32 %r10, 0;",
        "",
        "phase-race or data-race or arrival-mismatch or deadlock or data-race, phase-race",
        LONG,
    ),
    "a count that each role computes in its own way": Twins(
        Ring(2).kernel(quotient(choose_first=True), quotient(choose_first=False)),
        "min.u32 %r11, %r11, 5;",
        "",
        "deadlock",
        LONG,
    ),
    "flattened loops, of which one has work only at the end of a tile": Twins(
        lines(
            Ring(2).kernel(in_one_loop(), in_one_loop(MEET)),
            when("%tid_", "ge", 64, in_one_loop("HERE")("mov.u32 %y, 0;")),
        ),
        "",
        MEET,
        "deadlock or arrival-mismatch",
        {**LONG, "threads": 96},
    ),
    "the stages of a store, from a count of tiles": Twins(
        lines(
            Ring(2).kernel(
                tiles("%n", 12),
                lambda step: repeat("%n", repeat(12, step, counter="%j"), stores_of_tile("HERE")),
            )
        ),
        "3",
        "1",
        "data-race",
        {**LONG, "n": (0, 1000)},
    ),
    "counts that are loaded": Twins(
        Ring(2).kernel(loaded(512), loaded("HERE")),
        "516",
        "512",
        "deadlock or early-exit or deadlock, early-exit",
        LONG,
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_only_the_flawed_twin_fails(name):
    TWINS[name].check()


@pytest.mark.parametrize(("depth", "assumed"), [(3, True), (4, False)])
def test_a_count_that_runs_through_all_tiles(depth, assumed):
    """After 2^32 steps it would skip a stage, unless the depth divides that."""
    stage = f"rem.u32 %r1, %r10, {depth}; mad.lo.u32 %r1, %r1, 256, %mine;"
    stage += "st.shared.u32 [%r1], 0; add.u32 %r10, %r10, 1; bar.sync 0;"
    body = "mov.u32 %r10, 0; ld.global.u32 %r11, [%buffer]; and.b32 %r11, %r11, 1023;" + tiles("%n", "%r11")(stage)
    result = verify("fast", body, **LONG)
    assert (result.verdict, any("gives a stage" in text for text in result.assumptions)) == ("proved", assumed)


def test_a_proof_says_when_it_reads_a_register_that_nothing_wrote():
    for start, assumed in (("", True), ("mov.u32 %r1, 0;", False)):
        result = verify("fast", lines(start, SYNC, when("%r1", "ne", 0, RACE)))
        assert (result.verdict, any("before it is written" in text for text in result.assumptions)) == (
            "proved",
            assumed,
        )


def test_a_relation_rules_out_a_fault():
    body = lines("rem.u32 %r1, %n, 64;", SYNC, when("%r1", "eq", 32, RACE))
    assert outcome(verify("fast", body, **assuming("p2 % 64 == 0"))) == "proved"
    result = verify("fast", body, **assuming("p2 % 32 == 0", "p2 > 100"))
    assert outcome(result) == "data-race"
    assert result.findings[0].inputs["2"] % 64 == 32 and result.findings[0].inputs["2"] > 100


def test_a_relation_between_two_counts():
    ring = Ring(2).kernel(times("%n"), times("%r12"))
    body = "ld.param.u32 %r12, [map];" + ring
    assert outcome(verify("fast", body, **assuming("p2 == p3[0:u32]"))) == "proved"
    assert outcome(verify("fast", body, **assuming("p2 <= p3[0:u32]"))) == "deadlock"


@pytest.mark.parametrize(("limit", "expected"), [(9, "proved"), (10, "data-race")])
def test_fields_that_are_called_equal_keep_the_bounds_of_both(limit, expected):
    spec = f'assume = ["p0 == p1"]\n[params]\n0 = {{ min = 0, max = 99 }}\n1 = {{ min = 0, max = {limit} }}'
    body = "ld.param.u32 %r1, [m]; setp.eq.u32 %p1, %r1, 10; mov.u32 %r2, %tid.x; @%p1 st.shared.u32 [word], %r2;"
    text = support.kernel_text(f".shared .b32 word; {body}", params=".param .u32 m, .param .u32 n")
    assert outcome(verify_kernel(*support.load(text, spec), load_model())) == expected


@pytest.mark.parametrize("relations", [("p2 > 5", "p2 < 5"), ("p2 % 4 == 1", "p2 % 2 == 0"), ("p2 * p2 == 2",)])
def test_a_spec_that_no_launch_meets_proves_nothing(relations):
    assert outcome(verify("fast", RACE, **assuming(*relations))).startswith("unknown: no launch satisfies the spec")


def test_a_proof_lists_the_barriers_that_it_never_reached():
    body = lines(SYNC, when("%n", "gt", 3, "bar.sync 1;"))
    assert len(verify("fast", body, n=(0, 3)).coverage.unreached) == 1
    assert not verify("fast", body, n=(0, 4)).coverage.unreached


def test_a_proof_says_when_it_needs_counters_not_to_overflow():
    def answer(limit):
        loop = f"mov.u32 %r1, 0; again: setp.ge.s32 %p1, %r1, %r2; @%p1 bra end; {SYNC} add.s32 %r1, %r1, 64;"
        check = "setp.lt.s32 %p2, %r1, 0; @%p2 bar.sync 1, 64; bra again; end:"
        text = support.kernel_text(f"ld.param.u32 %r2, [n]; {loop} {check}", params=".param .u32 n")
        result = verify_kernel(*support.load(text, limit), load_model("default"), deadline=time.monotonic() + 60)
        return result.verdict, any("overflows" in assumption for assumption in result.assumptions)

    assert answer("") == ("proved", True)
    assert answer("[params]\n0 = { min = 0, max = 1000000 }") == ("proved", False)


def flattened(fence):
    """Tiles of %n steps in one loop. Each tile has the next of three buffers, which its last step hands over."""
    wrap = "setp.eq.u32 %p1, %r1, %n; add.u32 %r2, %r1, 1; selp.u32 %r1, 0, %r2, %p1;"
    turn = "add.u32 %r4, %r3, 1; setp.gt.u32 %p2, %r4, 2; selp.u32 %r5, 0, %r4, %p2; selp.u32 %r3, %r5, %r3, %p1;"
    write = "mad.lo.u32 %r6, %r3, 256, %mine; st.shared.u32 [%r6], %i;"
    read = "xor.b32 %r7, %r6, 128; ld.shared.u32 %y, [%r7];"
    start = "mov.u32 %r1, 0; mov.u32 %r3, 0; mov.u32 %r8, %nctaid.x;"
    return lines(start, repeat("%r8", wrap, turn, write, SYNC, read, fence))


@pytest.mark.parametrize(("fence", "expected"), [(SYNC, "proved"), ("", "data-race")])
def test_a_stage_that_moves_on_when_a_counter_wraps_at_a_parameter_stays_a_stage(fence, expected):
    result = verify("fast", flattened(fence), grid=None, **LONG)
    assert outcome(result) == expected


@pytest.mark.parametrize(
    "limits",
    ["ld.global.v2.u32 {%r10, %r11}, [%buffer];", "mul.lo.s32 %r10, %n, %n; mul.lo.s32 %r11, %r10, %n;"],
    ids=["loaded", "computed"],
)
@pytest.mark.parametrize(("step", "expected"), [(0, "data-race"), (1, "proved")])
def test_a_counter_that_starts_anywhere_keeps_its_bound(limits, step, expected):
    """Only the first iteration writes before the barrier. Without a bound, a counter could come round to it again."""
    start = limits + "mov.u32 %r12, %r10; setp.ge.s32 %p1, %r12, %r11; @%p1 bra end;"
    first = when("%r12", "eq", "%r10", "st.shared.u32 [%mine], 1;")
    read = "xor.b32 %r1, %mine, 128; ld.shared.u32 %y, [%r1]; st.global.u32 [%own], %y;"
    again = f"add.s32 %r12, %r12, {step}; setp.lt.s32 %p1, %r12, %r11; @%p1 bra again; end:"
    result = verify("fast", lines(start, "again:", first, SYNC, read, again), **LONG)
    assert outcome(result) == expected
    assert not any("counters" in assumption for assumption in result.assumptions)


def faulty_at(tiles):
    count = "shr.s32 %r1, %r1, 7; shr.s32 %r2, %r2, 7; mul.lo.s32 %r3, %r1, %r2;"
    fault = f"setp.eq.s32 %p1, %r3, {tiles}; @!%p1 bra end; bar.sync 1, 64; end:"
    body = f"ld.param.u32 %r1, [m]; ld.param.u32 %r2, [n]; {count} bar.sync 0; {fault}"
    text = support.kernel_text(body, params=".param .u32 m, .param .u32 n")
    return verify_kernel(*support.load(text), load_model())


def test_a_fault_that_needs_a_product_of_free_sizes_to_overflow_is_assumed_away():
    result = faulty_at(-(2**31))
    assert result.verdict == "proved"
    assert SIZES_ARE_MODERATE in result.assumptions


@pytest.mark.parametrize(("step", "expected"), [(5, "proved"), (-5, "deadlock")])
def test_so_is_one_that_needs_a_sum_to_overflow(step, expected):
    total = f"ld.param.u32 %r1, [m]; ld.param.u32 %r2, [n]; mad.lo.s32 %r3, %r1, 3, %r2; add.s32 %r4, %r3, {step};"
    body = total + "setp.lt.s32 %p1, %r4, %r3; @!%p1 bra end; bar.sync 1, 64; end:"
    text = support.kernel_text(body, params=".param .u32 m, .param .u32 n")
    result = verify_kernel(*support.load(text), load_model())
    assert outcome(result) in (expected, expected.replace("deadlock", "arrival-mismatch"))
    assert (SIZES_ARE_MODERATE in result.assumptions) == (expected == "proved")


def test_a_fault_at_a_small_product_is_not():
    assert faulty_at(35).verdict == "violated"


def sliding_window(last):
    """One warp goes through a window of blocks in one loop, and the other in two that part at its edge."""

    def blocks(result, size):
        toward_zero = f"shr.s32 %r8, {size}, 31; shr.u32 %r8, %r8, 25; add.s32 %r8, %r8, {size};"
        return f"{toward_zero} shr.s32 {result}, %r8, 7;"

    def through(start, end):
        return lines(f"sub.s32 %r9, {end}, {start}; max.s32 %r9, %r9, 0;", repeat("%r9", MEET))

    sizes = "ld.param.u32 %r1, [q]; ld.param.u32 %r2, [k]; ld.param.u32 %r3, [left]; ld.param.u32 %r4, [right];"
    ends = "sub.s32 %r1, %r2, %r1; sub.s32 %r3, %r1, %r3; add.s32 %r4, %r1, %r4; add.s32 %r5, %r3, 200;"
    edge = "max.s32 %r6, %r3, %r5; min.s32 %r6, %r6, %r4;"
    window = lines(blocks("%r3", "%r3"), blocks("%r4", "%r4"), blocks("%r5", "%r5"), edge)
    roles = lines(
        "mov.u32 %r7, %tid.x;",
        when("%r7", "lt", 32, through("%r3", "%r4")),
        when("%r7", "ge", 32, through("%r3", "%r6"), through(last, "%r4")),
    )
    params = ", ".join(f".param .u32 {name}" for name in ("q", "k", "left", "right"))
    text = support.kernel_text(
        lines(".reg .b32 %i; .reg .pred %ok;", sizes, ends, window, roles), threads=64, params=params
    )
    return verify_kernel(*support.load(text), load_model())


def test_inputs_that_a_trip_count_adds_up_are_narrowed_further_and_the_proof_says_so():
    result = sliding_window("%r6")
    assert result.verdict == "proved"
    assert sum("+-2^26" in assumption for assumption in result.assumptions) == 4
    assert outcome(sliding_window("%r3")) == "deadlock"


@pytest.mark.parametrize(("least", "expected"), [(1, "proved"), (0, "deadlock or arrival-mismatch")])
def test_the_roles_of_a_flattened_loop_share_a_counter_if_the_path_makes_their_limits_equal(least, expected):
    limit = "ld.global.u32 %r13, [%buffer+512];"
    third = in_one_loop(MEET)("mov.u32 %y, 0;").replace(limit, limit + "max.u32 %r13, %r13, 1;")
    roles = lines(Ring(2).kernel(in_one_loop(), in_one_loop(MEET)), when("%tid_", "ge", 64, third))
    result = verify("fast", lines(limit, when("%r13", "ge", least, roles)), **LONG | {"threads": 96}, seconds=10)
    assert outcome(result) in expected.split(" or ")


@pytest.mark.parametrize(("tested", "makes_rounds"), [("%r11", True), ("%j", False)])
def test_a_short_loop_is_not_unrolled_if_data_skip_its_steps(tested, makes_rounds):
    entry = "mad.wide.u32 %rd1, %j, 4, %buffer; ld.global.u32 %r11, [%rd1];"
    body = repeat("%n", repeat(7, entry, when(tested, "ne", 0, SYNC), counter="%j"))
    kernel = Kernel(*load(body)[1:])
    assert build_program(kernel, Precision.least(kernel, frozenset())).nested == makes_rounds


@pytest.mark.parametrize(("first", "makes_rounds"), [("%ntid.x", False), ("%n", True)])
def test_a_loop_that_halves_the_block_is_short(first, makes_rounds):
    halving = f"{{ mov.u32 %j, {first}; again: {SYNC} shr.u32 %j, %j, 1; setp.ne.u32 %p1, %j, 0; @%p1 bra again; }}"
    kernel = Kernel(*load(repeat("%n", halving))[1:])
    assert build_program(kernel, Precision.least(kernel, frozenset())).nested == makes_rounds


class CursorRing(Ring):
    """Each role keeps its stage in %r10, and its parity in %r11."""

    def step(self, label, parity, own, *body):
        place = f"xor.b32 %r2, %r11, {parity}; mad.lo.u32 %r3, %r10, 128, %data; mad.lo.u32 %r4, %r10, 16, %data;"
        wait = f"{{ {label}: mbarrier.try_wait.parity.shared.b64 %p1, [%r4+{own}], %r2; @!%p1 bra {label}; }}"
        advance = f"add.u32 %r10, %r10, 1; setp.eq.u32 %p2, %r10, {self.depth}; selp.u32 %r10, 0, %r10, %p2;"
        return lines(place, wait, *body, advance, "selp.u32 %r2, 1, 0, %p2; xor.b32 %r11, %r11, %r2;")


def unrolled(factor, steps):
    test = f"add.u32 %j, %j, {factor}; setp.ne.u32 %p6, %j, {steps}; @%p6 bra by{factor};"
    return lambda step: "mov.u32 %r11, 0;" + repeat("%n", f"mov.u32 %j, 0; by{factor}:", *[step] * factor, test)


@pytest.mark.parametrize(("steps", "is_proved"), [(112, True), (108, False)])
def test_roles_that_are_unrolled_differently_need_no_residues_of_the_ring(monkeypatch, steps, is_proved):
    asked, grant = [], Driver.grant
    monkeypatch.setattr(Driver, "grant", lambda driver, more: (asked.append(more), grant(driver, more))[1])
    result = verify("fast", CursorRing(5).kernel(unrolled(8, 112), unrolled(4, steps)), **LONG)
    assert (result.verdict == "proved") == is_proved
    assert not (is_proved and any(more.congruent for more in asked))
