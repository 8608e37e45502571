"""Rules of single instructions, and forms that the engine must not guess at."""

import pytest
import support
from kernels import SYNC, cta, lines, load, outcome, set_up, thread, verify, when

from fenceproof.model import load_model
from fenceproof.oracles.exact import verify_kernel

RACE = "st.shared.u32 [%data], %tid_;"


def judge(*body, threads=2, **launch):
    return outcome(verify("exact", lines(*body), threads=threads, **launch))


@pytest.mark.parametrize(
    ("strange", "known", "operands"),
    [
        ("fence.acq_rel.cta.gpu", "fence.acq_rel.gpu", ""),
        ("fence.relaxed.gpu", "fence.sc.gpu", ""),
        ("ld.release.gpu.global.u32", "ld.acquire.gpu.global.u32", "%y, [%flags]"),
        ("ld.global.L2::swap.u32", "ld.global.L1::no_allocate.L2::128B.u32", "%y, [%flags]"),
        ("st.acquire.gpu.global.u32", "st.release.gpu.global.u32", "[%flags], 1"),
        ("red.acquire.gpu.global.add.u32", "red.release.gpu.global.add.u32", "[%flags], 1"),
        ("add.twice.u32", "add.sat.u32", "%y, %n, 1"),
    ],
)
def test_a_modifier_that_is_not_decoded_is_unknown(strange, known, operands):
    assert f"does not know `{strange}`" in judge(f"{strange} {operands};")
    assert judge(f"{known} {operands};") == "proved"


@pytest.mark.parametrize(
    "instruction",
    [
        "wgmma.fence.sync.aligned;",
        "setmaxnreg.dec.sync.aligned.u32 40;",
        "st.bulk.weak.shared::cta [%data], 12, 0;",
        "stmatrix.sync.aligned.m16n8.x1.trans.shared.b8 [%data], {%tid_};",
    ],
)
def test_an_instruction_without_rules_is_unknown(instruction):
    assert "does not know" in judge(when("%tid_", "lt", 32, instruction), threads=128, target="sm_100a")


@pytest.mark.parametrize(
    ("instruction", "result"),
    [
        ("add.sat.u32 %y, 0x7fffffff, 2;", 0x80000001),
        ("add.sat.u32 %y, -1, %n;", 0xFFFFFFFF),
        ("add.sat.s32 %y, 0x7fffffff, %n;", 0x7FFFFFFF),
        ("sub.sat.s32 %y, 0x80000000, %n;", 0x80000000),
        ("div.u32 %y, 6, 3;", 2),
        ("mov.f32 %f1, 0f3FC00000; mov.b32 %y, %f1;", 0x3FC00000),
    ],
)
def test_a_result_that_is_known(instruction, result):
    assert judge(instruction, when("%y", "ne", result, RACE)) == "proved"


@pytest.mark.parametrize(
    ("instruction", "guess"),
    [
        ("div.u32 %y, 5, %x;", 0xFFFFFFFF),
        ("rem.u32 %y, 5, %x;", 5),
        ("mov.f32 %f1, 1.5; mov.b32 %y, %f1;", 0),
        ("mov.u32 %y, %warpid;", 0),
    ],
)
def test_a_result_that_may_not_be_guessed(instruction, guess):
    assert judge(instruction, when("%y", "ne", guess, RACE)) != "proved"


@pytest.mark.parametrize(("factor", "expected"), [("%cta", "data-race"), (0, "proved")])
def test_clusters_with_one_formula_can_differ_in_their_faults(factor, expected):
    assert judge(f"mul.lo.u32 %y, %tid_, {factor}; st.shared.u32 [%data], %y;", grid=2) == expected


def test_a_reduction_does_not_meet_a_plain_barrier():
    reduction = "setp.eq.u32 %p1, %n, 0; bar.red.or.pred %p2, 0, %p1;"
    first, second = (when("%tid_", relation, 32, SYNC) for relation in ("lt", "ge"))
    assert judge(first, reduction, second, threads=64) == "arrival-mismatch"
    assert judge(first, second, reduction, threads=64) == "proved"
    assert "also given a count" in judge("bar.sync 0, 64;", reduction, threads=64)


@pytest.mark.parametrize(("mode", "expected"), [("up", "divergence"), ("bfly", "proved")])
def test_shuffles_meet_only_their_own_kind(mode, expected):
    first, second = (f"shfl.sync.{m}.b32 %y, %x, 1, 31, 3;" for m in (mode, "bfly"))
    assert judge(thread(0, first), thread(1, second)) == expected


@pytest.mark.parametrize(
    ("early", "common"),
    [
        ("shfl.sync.idx.b32 %y, 7, 0, 31, 3;", "shfl.sync.idx.b32 %j, 0, 0, 31, 3;"),
        ("vote.sync.ballot.b32 %y, !%p1, 3;", "vote.sync.ballot.b32 %j, %p1, 3;"),
    ],
)
def test_a_lane_that_is_a_round_ahead_brings_another_value(early, common):
    start, use = "setp.ne.u32 %p1, %n, %n;", thread(1, when("%j", "ne", 0, "st.shared.u32 [%data+1], 1;"))
    assert judge(start, thread(0, early), common, thread(1, early), use) != "proved"
    assert judge(start, thread(0, early), thread(1, early), common, use) == "proved"


@pytest.mark.parametrize(("aligned", "expected"), [(".aligned", "divergence"), ("", "proved")])
def test_an_aligned_cluster_wait(aligned, expected):
    waits = (thread(number, f"barrier.cluster.wait{aligned};") for number in (0, 1))
    assert judge("barrier.cluster.arrive;", *waits, cluster=2) == expected


@pytest.mark.parametrize(("lanes", "expected"), [(16, "divergence"), (32, "proved")])
def test_mma_needs_all_lanes(lanes, expected):
    tile = "{%f0, %f1, %f2, %f3}"
    multiply = f"mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {tile}, {{%x, %x}}, {{%x}}, {tile};"
    launch = load(when("%tid_", "lt", lanes, multiply))
    assert outcome(verify_kernel(*launch, load_model(), confirm=False)) == expected


@pytest.mark.parametrize(("form", "colliding", "apart"), [("x2", 7, 15), ("x2.trans", 14, 15)])
def test_one_lane_of_stmatrix_may_not_write_a_row_twice(form, colliding, apart):
    def store(mask):
        address = f"and.b32 %r1, %tid_, {mask}; mad.lo.u32 %r1, %r1, 16, %data;"
        return judge(address, f"stmatrix.sync.aligned.m8n8.{form}.shared.b16 [%r1], {{%x, %n}};", threads=32)

    assert "rows collide" in store(colliding)
    assert store(apart) == "proved"


@pytest.mark.parametrize(("size", "expected"), [(1_000_000, "tx-mismatch"), (500_000, "proved")])
def test_the_bytes_of_a_phase_have_a_limit(size, expected):
    assert judge(set_up(1), f"mbarrier.expect_tx.relaxed.cta.shared.b64 [%bars], {size};") == expected


@pytest.mark.parametrize(("loaded", "expected"), [("u16.v2 {%rs1, %rs2}", "data-race"), ("u32 %y", "proved")])
def test_strong_vectors_go_by_their_elements(loaded, expected):
    store = thread(0, "st.relaxed.cta.global.u32.v2 [%flags], {1, 1};")
    assert judge(store, thread(1, f"ld.relaxed.cta.global.{loaded}, [%flags];")) == expected


@pytest.mark.parametrize(("kind", "register", "is_proved"), [("u64", "%rd", False), ("u32", "%r", True)])
def test_a_vector_of_32_bytes_can_tear(kind, register, is_proved):
    store = cta(0, f"st.relaxed.gpu.global.v4.{kind} [%flags], {{1, 1, 1, 1}};")
    read = f"ld.relaxed.gpu.global.v4.{kind} {{{register}1, _, _, {register}4}}, [%flags];"
    torn = f"setp.ne.{kind} %p1, {register}1, {register}4; @%p1 st.shared.u32 [%data+1], 1;"
    assert (judge(store, cta(1, read, torn), threads=1, grid=2, target="sm_100a") == "proved") == is_proved


def tensor_store(coordinates="0, 0", box="[4, 1]", align=64, offset=0, threads=1):
    body = f"""
    .shared .align 128 .b8 tile[256]; mov.u32 %r0, %tid.x; mov.u32 %r1, tile; mad.lo.u32 %r1, %r0, 128, %r1;
    mov.u64 %rd1, map; cvta.param.u64 %rd1, %rd1; add.u64 %rd1, %rd1, {offset};
    st.shared.v4.u32 [%r1], {{%r0, 1, 1, 1}}; fence.proxy.async;
    cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rd1, {{{coordinates}}}], [%r1];
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    text = support.kernel_text(body, threads=threads, params=f".param .align {align} .b8 map[256]")
    spec = f'[[tensor_map]]\nparam = "0+{offset}"\nbox = {box}\nelement_bytes = 4'
    return outcome(verify_kernel(*support.load(text, spec), load_model(), confirm=False))


@pytest.mark.parametrize(
    ("wrong", "right", "expected"),
    [
        ({"coordinates": "1, 0"}, {"coordinates": "4, 1"}, "misaligned"),
        ({"offset": 8}, {"offset": 64}, "misaligned"),
        ({"align": 8}, {"align": 128}, "alignment of less than 64"),
        ({"box": "[4, 1, 1]"}, {}, "tensor map of rank 3"),
        ({"threads": 2}, {"threads": 2, "coordinates": "0, %r0"}, "data-race"),
    ],
)
def test_tensor_copies(wrong, right, expected):
    assert expected in tensor_store(**wrong)
    assert tensor_store(**right) == "proved"


def test_a_bulk_store_completes_only_in_a_group():
    def store(completion):
        copy = f"cp.async.bulk.global.shared::cta.{completion} [%buffer], [%data], 16;"
        wait = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
        return judge("st.shared.v4.u32 [%data], {1, 1, 1, 1}; fence.proxy.async;", copy, wait, threads=1)

    assert "the completion of" in store("mbarrier::complete_tx::bytes")
    assert store("bulk_group") == "proved"
