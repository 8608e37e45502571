"""What `assume` and names change in a verdict."""

import pytest
from kernels import SYNC, fill, lines, outcome, verify
from support import kernel_text

import fenceproof

# Each CTA writes its own 32 words of a buffer of 2048.
OWN_ROW = "mad.wide.u32 %own, %cta, 128, %own; st.global.u32 [%own], %tid_;"


@pytest.mark.parametrize(
    ("relation", "most", "expected"),
    [
        ("grid.x == (n + 31) // 32", 2048, "proved"),
        ("grid.x == (n + 31) // 32", 2049, "out-of-bounds"),
        ("grid.x >= (n + 31) // 32", 2048, "out-of-bounds"),
    ],
)
def test_grid_follows_a_parameter(relation, most, expected):
    spec = f"assume = ['{relation}', 'grid.y == grid.z == 1']"
    result = verify("fast", OWN_ROW, grid=None, n=(1, most), spec=spec)
    assert outcome(result) == expected
    for finding in result.findings:
        (n,) = [value.value for value in finding.witness.values if value.key == (2, 0)]
        assert finding.witness.grid[0] >= (n + 31) // 32
        assert "the buffer `buffer`" in finding.message


def test_grid_counts_ctas_and_not_clusters():
    for most, expected in (64, "proved"), (66, "out-of-bounds"):
        spec = f"assume = ['grid.x <= {most}', 'grid.y == grid.z == 1']"
        assert outcome(verify("fast", OWN_ROW, grid=None, cluster=2, spec=spec)) == expected


@pytest.mark.parametrize("engine", ["fast", "exact"])
def test_fixed_grid_bounds_a_parameter(engine):
    body = "mad.lo.u32 %mine, %n, 2048, %mine; st.shared.u32 [%mine], %tid_;"
    assert outcome(verify(engine, body, threads=1, grid=2, n=(0, 4), spec="assume = ['n <= grid.x + 1']")) == "proved"
    assert outcome(verify(engine, body, threads=1, grid=2, n=(0, 4), spec="assume = ['n <= grid.x + 2']")) != "proved"


def test_grid_that_no_launch_has_is_no_proof():
    assert "no launch satisfies" in outcome(verify("fast", OWN_ROW, grid=None, spec="assume = ['grid.x < n - 3']"))


# Each thread writes the shared word that its element of `buffer` names, plus one.
LOOK_UP = "ld.global.u32 %x, [%own]; mad.lo.u32 %y, %x, 4, %data; st.shared.u32 [%y+4], 0;"


@pytest.mark.parametrize(
    ("bounds", "is_safe"),
    [
        ("0 <= buffer[i] < 2047", True),
        ("0 <= buffer[i] <= 2047", False),
        ("2047 > buffer[i] >= -1", True),
        ("2047 > buffer[i] >= -2", False),
        ("buffer[i:u32] < n + 2044", True),
        ("buffer[i:u32] < n + 2045", False),
        ("buffer[i] < 2047", False),
        ("0 <= buffer[i:s16] < 2047", False),
    ],
)
def test_bounds_of_contents(bounds, is_safe):
    assert (verify("fast", LOOK_UP, threads=1, spec=f"assume = ['{bounds}']").verdict == "proved") == is_safe


IN_STRUCT = """.version 8.0
.target sm_80
.address_size 64
.visible .entry look_up(.param .align 8 .b8 tensors[16]) .reqntid 1 {
    .reg .b32 %x, %y; .reg .b64 %second; .shared .align 4 .b8 table[64];
    ld.param.u64 %second, [tensors+8]; ld.global.u32 %x, [%second];
    mov.u32 %y, table; mad.lo.u32 %y, %x, 4, %y; st.shared.u32 [%y], 0; ret;
}"""


@pytest.mark.parametrize(("offset", "most", "is_safe"), [(8, 15, True), (8, 16, False), (0, 15, False)])
def test_contents_behind_a_pointer_in_a_struct(offset, most, is_safe):
    result = fenceproof.verify(IN_STRUCT, f"assume = ['0 <= p0[{offset}:u64][i] <= {most}']", advice=False)
    assert (result.verdict == "proved") == is_safe


@pytest.mark.parametrize(
    ("pointer", "cause"), [("p0", r"as in .*p0\[0:u64\]"), ("p0[8:u32]", "no pointer"), ("p0[16:u64]", "lies outside")]
)
def test_contents_need_a_whole_pointer(pointer, cause):
    with pytest.raises(fenceproof.InputError, match=cause):
        fenceproof.verify(IN_STRUCT, f"assume = ['0 <= {pointer}[i] < 16']")


def test_bounds_hold_for_the_element_of_every_thread():
    read = LOOK_UP.replace("st.shared.u32 [%y+4], 0", "ld.shared.u32 %y, [%y+4]")
    body = lines(fill(512, 32), SYNC, read, "st.global.u32 [%rd20], %y;")
    assert outcome(verify("fast", body, spec="assume = ['0 <= buffer[i] < 127']")) == "proved"
    assert outcome(verify("fast", body, spec="assume = ['0 <= buffer[i] < 128']")) == "uninitialized"


def test_witness_keeps_the_bounds():
    (finding,) = verify("fast", LOOK_UP, threads=1, spec="assume = ['2040 <= buffer[i] <= 2047']").findings
    assert finding.kind == "out-of-bounds"
    assert {loaded.value for loaded in finding.witness.memory} <= set(range(2040, 2048))


@pytest.mark.parametrize(("first", "second"), [(0, 4), (-4, 0), (4, 12), (4, 0)])
def test_order_of_contents(first, second):
    body = f"""mad.wide.u32 %rd1, %n, 4, %buffer; ld.global.u32 %x, [%rd1+{first}]; ld.global.u32 %y, [%rd1+{second}];
        sub.u32 %x, %y, %x; mad.lo.u32 %y, %x, 4, %data; st.shared.u32 [%y], 0;"""

    def answer(*more):
        return outcome(verify("fast", body, threads=1, n=(1, 2000), spec=f"assume = {['0 <= buffer[i] < 99', *more]}"))

    assert answer() == "out-of-bounds"
    assert (answer("buffer[i] <= buffer[i + 1]") == "proved") == (first < second)


def test_unordered_witness_is_no_alarm():
    """Far neighbours are not ordered for the engine, and it must not report what the spec rules out."""
    body = """mad.wide.u32 %rd1, %n, 4, %buffer; ld.global.u32 %x, [%buffer]; ld.global.u32 %y, [%rd1];
        sub.u32 %x, %y, %x; mad.lo.u32 %y, %x, 4, %data; st.shared.u32 [%y], 0;"""
    spec = "assume = ['0 <= buffer[i] <= buffer[i + 1] < 99']"
    assert verify("fast", body, threads=1, n=(20, 2000), spec=spec).verdict != "violated"


def test_exact_engine_reports_nothing_that_the_bounds_rule_out():
    answer = outcome(verify("exact", LOOK_UP, threads=1, spec="assume = ['0 <= buffer[i] < 2047']"))
    assert "contents that `assume` rules out" in answer


def test_promise_ends_where_the_kernel_writes():
    body = lines("mad.wide.u32 %rd1, %n, 4, %buffer; st.global.u32 [%rd1], 5000;", LOOK_UP)
    assert verify("fast", body, threads=1, spec="assume = ['0 <= buffer[i] < 2047']").verdict != "proved"


@pytest.mark.parametrize(("offset", "name"), [(64, "bytes 0..4 of `tile`"), (68, "bytes 68..72 of `dynamic`")])
def test_report_names_a_part_of_dynamic_shared_memory(offset, name):
    body = f"mov.u32 %r1, %tid.x; st.shared.u32 [dynamic+{offset}], %r1;"
    text = kernel_text(body, before=".shared .b32 other; .extern .shared .align 16 .b8 dynamic[];")
    (finding,) = fenceproof.verify(text, "shared.tile = { offset = 64, bytes = 4 }", advice=False).findings
    assert name in finding.sites[0].label
