"""An access is bounded by the variable or buffer that its address came from, wherever things happen to lie."""

import pytest
import support
from kernels import SYNC, SYNC_CLUSTER, cta, lines, load, outcome, verify, when

from fenceproof.model import load_model
from fenceproof.oracles.exact import verify_kernel
from fenceproof.oracles.exact.program.steps import ONE_PLACEMENT

ARRAYS = """
.shared .align 16 .b8 brief[16]; .shared .align 16 .b8 full[4096];
mov.u32 %r1, brief; mov.u32 %r2, full; setp.eq.u32 %p1, %n, 1;
"""
POINTERS = """
ld.param.u64 %rd1, [a]; ld.param.u64 %rd2, [b]; ld.param.u64 %rd5, [n]; mov.u32 %r0, %tid.x;
cvta.to.global.u64 %rd1, %rd1; cvta.to.global.u64 %rd2, %rd2; setp.lt.u64 %p1, %rd5, 20;
"""


def judge(body, threads=1, **launch):
    return outcome(verify_kernel(*support.load(support.kernel_text(body, threads=threads, **launch)), load_model()))


def with_pointers(body, named="0"):
    text = support.kernel_text(POINTERS + body, threads=2, params=".param .u64 a, .param .u64 b, .param .u64 n")
    spec = f"[params]\n{named} = {{ buffer = 64 }}\n2 = {{ min = 0, max = 60 }}"
    return verify_kernel(*support.load(text, spec), load_model())


@pytest.mark.parametrize(
    "route",
    [
        "selp.b32 %r3, %r1, %r2, %p1;",
        "mov.u32 %r3, %r2; @%p1 mov.u32 %r3, %r1;",
        "mov.u32 %r3, %r2; @!%p1 bra over; mov.u32 %r3, %r1; over:",
        "shfl.sync.idx.b32 %r3, %r1, 0, 31, 1;",
        "shr.u32 %r3, %r1, 2; shl.b32 %r3, %r3, 2;",
        "mov.b64 %rd1, {%r1, %x}; cvt.u32.u64 %r3, %rd1;",
        "sub.u32 %r3, %r2, %r2; add.u32 %r3, %r3, %r1;",
    ],
)
@pytest.mark.parametrize(("offset", "expected"), [(64, "out-of-bounds"), (12, "proved")])
def test_an_index_may_not_run_into_the_next_array(route, offset, expected):
    body = lines(ARRAYS, route, f"st.shared.u32 [%r3+{offset}], 1;")
    assert outcome(verify_kernel(*load(body, threads=1), load_model(), confirm=False)) == expected


def test_each_choice_has_its_own_bounds():
    body = "selp.b32 %r3, %r1, %r2, %p1; selp.b32 %r4, 12, 64, %p1; add.u32 %r3, %r3, %r4; st.shared.u32 [%r3], 1;"
    assert outcome(verify("exact", ARRAYS + body, threads=1)) == "proved"


@pytest.mark.parametrize(
    "route",
    ["mov.u32 %r3, 1024;", "min.u32 %r3, %r1, %r2;", "st.shared.u32 [%data], %r1; ld.shared.u32 %r3, [%data];"],
)
def test_an_address_without_one_origin_is_unknown_if_it_is_reached(route):
    body = lines(ARRAYS, route, when("%n", "eq", 50, "st.shared.u32 [%r3], 1;"))
    assert "just one buffer" in outcome(verify("exact", body, threads=1, n=(0, 99)))
    assert outcome(verify("exact", body, threads=1, n=(0, 99), spec='assume = ["p2 != 50"]')) == "proved"


@pytest.mark.parametrize(("value", "expected"), [("%r0", "data-race"), ("1", "proved")])
def test_a_named_buffer_is_checked_when_it_is_one_of_two(value, expected):
    choice = "add.u64 %rd1, %rd1, %rd5; add.u64 %rd2, %rd2, %rd5; selp.b64 %rd3, %rd1, %rd2, %p1;"
    assert outcome(with_pointers(f"{choice} st.global.u8 [%rd3], {value};")) == expected


def test_the_distance_between_two_buffers_is_not_followed():
    step = "and.b64 %rd5, %rd5, 1; sub.u64 %rd3, %rd2, %rd1; mad.lo.u64 %rd3, %rd3, %rd5, %rd1;"
    assert "just one buffer" in outcome(with_pointers(f"{step} st.global.u8 [%rd3], %r0;", named="1"))


@pytest.mark.parametrize(("test", "assumed"), [("%rd2, 0", True), ("%rd3, 0", True), ("%rd2, %rd4", False)])
def test_a_test_of_an_address_is_an_assumption(test, assumed):
    body = f"and.b64 %rd3, %rd1, 15; add.u64 %rd4, %rd2, 8; setp.eq.u64 %p2, {test}; @%p2 st.global.u8 [%rd1], 1;"
    assert (ONE_PLACEMENT in with_pointers(body).assumptions) == assumed


@pytest.mark.parametrize("space", ["shared", "global"])
def test_a_variable_has_only_its_declared_alignment(space):
    def store(align, rounding=""):
        body = f"mov.u64 %rd1, tile; {rounding} st.{space}.v4.u32 [%rd1], {{1, 1, 1, 1}};"
        return judge(body, before=f".{space} .align {align} .b8 tile[64];")

    for answer in (store(4), store(4, "and.b64 %rd1, %rd1, 0xfffffffffeffffff;")):
        assert answer == "misaligned" or "more than its variable declares" in answer
    assert store(16) == store(4, "add.u64 %rd1, %rd1, 15; and.b64 %rd1, %rd1, -16;") == "proved"


@pytest.mark.parametrize(("rank", "expected"), [(256, "out-of-bounds"), (1, "proved")])
def test_a_rank_does_not_wrap(rank, expected):
    store = cta(0, f"mapa.shared::cluster.u32 %r1, %mine, {rank}; st.shared::cluster.u32 [%r1], 1;")
    launch = load(lines(SYNC_CLUSTER, store, SYNC_CLUSTER), threads=1, cluster=2)
    assert outcome(verify_kernel(*launch, load_model(), confirm=False)) == expected


@pytest.mark.parametrize(("space", "expected"), [("global", "data-race"), ("shared", "proved")])
def test_the_space_of_a_chosen_pointer(space, expected):
    choice = "cvta.shared.u64 %rd1, data; setp.eq.u32 %p1, %n, 1; selp.b64 %rd1, %rd1, %buffer, %p1;"
    first, second = (when("%tid_", "eq", t, "@%p1 st.u32 [%rd1], %tid_;") for t in (0, 1))
    body = lines(choice, f"isspacep.{space} %p2, %rd1;", first, f"@%p2 {SYNC}", second)
    assert outcome(verify("exact", body, threads=2)) == expected


@pytest.mark.parametrize(("stride", "expected"), [(0, "data-race"), (8, "proved")])
def test_a_pointer_from_a_table_of_parameters(stride, expected):
    body = f"mov.u32 %r0, %tid.x; mov.u64 %rd1, table; mad.wide.u32 %rd1, %r0, {stride}, %rd1;"
    body += "ld.param.u64 %rd2, [%rd1]; st.global.u32 [%rd2], %r0;"
    text = support.kernel_text(body, threads=2, params=".param .align 8 .b8 table[16]")
    spec = '[params]\n"0+0:u64" = { buffer = 4 }\n"0+8:u64" = { buffer = 4 }'
    assert outcome(verify_kernel(*support.load(text, spec), load_model())) == expected


def test_a_constant_is_not_in_the_global_space():
    wrong, right = (
        judge(f"mov.u64 %rd1, table; ld.{space}.u32 %r1, [%rd1];", before=".const .align 4 .b8 table[64];")
        for space in ("global", "const")
    )
    assert "of its space" in wrong and right == "proved"
