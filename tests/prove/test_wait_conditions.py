"""Faults that lie just outside the condition of a shortcut: of owned registers, spins, idle threads and early reads."""

import pytest
from kernels import PROXY_FENCE, SYNC, SYNC_WARP, arrive, descriptor, fill, lines, set_up, thread, when, without_tries

OUT = "st.global.u32 [%own+4096], %y;"
REGISTER_FENCE = "wgmma.fence.sync.aligned;"
COMMIT, WAIT = "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"
NEVER = "setp.gt.u32 %p1, %n, 100;"


def multiply(operand="%rd9"):
    flags = "1, 1, 1, 0, 0" if operand == "%rd9" else "1, 1, 1, 0"
    return f"wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%f0, %f1, %f2, %f3}}, {operand}, %rd9, {flags};"


def warpgroup(*body):
    return without_tries(fill(2048, 128), PROXY_FENCE, SYNC, descriptor(), *body, threads=128)


def read_of_an_accumulator_behind_a_guarded_one(fixed):
    """The first use of the accumulator is switched off, and the second comes before the wait."""
    uses = lines("@%p1 st.global.f32 [%own], %f0;", WAIT * fixed, "st.global.f32 [%own+4096], %f1;")
    return warpgroup(NEVER, REGISTER_FENCE, multiply(), COMMIT, uses, WAIT)


def unfenced_write_before_a_guarded_one(fixed):
    """The last write of the accumulator is switched off, and the one before it follows the fence."""
    writes = lines("ld.global.f32 %f0, [%own];", REGISTER_FENCE * fixed, "@%p1 ld.global.f32 %f1, [%own];")
    return warpgroup(NEVER, REGISTER_FENCE, writes, multiply(), COMMIT, WAIT)


def no_fence_after_either_of_two_moves(fixed, test="gt"):
    """Each side of a branch clears the accumulator, and only one can run."""
    sides = f"setp.{test}.u32 %p1, %n, 100; @%p1 bra other; mov.b32 %f0, 0; bra start; other: mov.b32 %f0, 0; start:"
    return warpgroup(sides, REGISTER_FENCE * fixed, multiply(), COMMIT, WAIT)


def no_fence_after_the_other_move(fixed):
    return no_fence_after_either_of_two_moves(fixed, "le")


def operand_replaced_by_its_neighbour(fixed):
    """One load gives two words, and the second replaces the first in a register of A."""
    load = "mad.wide.u32 %rd1, %tid_, 8, %buffer; ld.global.v2.u32 {%r1, %r2}, [%rd1]; mov.b32 %r3, %r1;"
    product = lines(REGISTER_FENCE, multiply("{%r3, %r1, %r1, %r1}"), COMMIT)
    return warpgroup(load, product, WAIT * fixed, "mov.b32 %r3, %r2;", WAIT)


def operand_restored_by_a_guarded_copy(fixed):
    """A register of A is written from another, to which only a move that is switched off has copied it."""
    load = "ld.global.u32 %r1, [%own]; ld.global.u32 %r2, [%own+1024];"
    product = lines(REGISTER_FENCE, multiply("{%r1, %r1, %r1, %r1}"), COMMIT)
    return warpgroup(NEVER, load, product, WAIT * fixed, "@%p1 mov.b32 %r2, %r1; mov.b32 %r1, %r2;", WAIT)


def chained_product_of_its_own_accumulator(fixed):
    """The second product adds to the accumulator of the first, and also takes it as A."""
    second = lines("mov.b32 %r1, %f0;", REGISTER_FENCE, multiply("{%r1, %r1, %r1, %r1}"), COMMIT, WAIT)
    return warpgroup(REGISTER_FENCE, multiply(), COMMIT, WAIT * fixed, second)


def register_that_only_a_failed_try_sets(fixed):
    """If the spin has failed once, all threads store to one word."""
    spin = "again: mbarrier.try_wait.parity.shared.b64 %p1, [%bars], 0; @%p1 bra done; mov.u32 %r1, 1; bra again; done:"
    store = f"st.shared.u32 [{'%mine' if fixed else '%data'}], %tid_;"
    return without_tries(set_up(32), arrive(0), spin, when("%r1", "eq", 1, store))


def tile_whose_lanes_give_two_addresses(fixed):
    """The address of a `wmma.load` comes from the thread's index, and not from the warp's."""
    at = f"{'shr.u32 %r1, %tid_, 5' if fixed else 'and.b32 %r1, %tid_, 1'}; mad.lo.u32 %r1, %r1, 1024, %data;"
    load = "wmma.load.c.sync.aligned.row.m16n16k16.shared.f32 {%f1, %f2, %f3, %f4, %f5, %f6, %f7, %f8}, [%r1], 16;"
    return without_tries(fill(2048, 64), SYNC, at, load, threads=64)


def early_read_under_a_reused_predicate(fixed):
    """Two loads have one predicate register, which is false for the first and true for the second."""
    load, wait = "@%p1 ld.global.u32 %y, [%own];", "griddepcontrol.wait;"
    body = lines(NEVER, load, wait * fixed, "setp.le.u32 %p1, %n, 100;", load, wait, OUT)
    return without_tries(body, model="strict")


def idle_lane_that_hands_a_write_on(fixed):
    """With n = 33 thread 32 is alone in its warp. It writes and exits, so that nobody tells thread 0."""
    leave = "setp.ge.u32 %p1, %tid_, %n; @%p1 ret;"
    write = lines(thread(32, "st.shared.u32 [%data], 1;"), SYNC_WARP, SYNC * fixed, thread(32, "ret;"))
    read = thread(0, "ld.shared.u32 %y, [%data];", OUT)
    return without_tries(fill(256, 64), SYNC, leave, write, SYNC, read, threads=64, n=(33, 36))


def unwritten_address_in_a_tensor_map(fixed):
    """A map in shared memory gets an address that nothing wrote, and is published."""
    write = "st.shared.u64 [%data+1024], %buffer;" * fixed
    replace = "tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%data], %rd1;"
    publish = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
    change = thread(0, write, "ld.shared.u64 %rd1, [%data+1024];", replace)
    return without_tries(fill(128, 32), SYNC, change, SYNC, f"{publish} [%rd20], [%data], 128;")


def matrix_store_that_depends_on_a_later_load(fixed):
    """A loop loads tiles 0 and 1. The store over tile 0 depends only on the load of tile 1."""
    rows = "mad.lo.u32 %r4, %tid_, 16, %data; mov.u32 %i, 0; head: mad.lo.u32 %r3, %i, 512, %r4;"
    load = "ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%r1}, [%r3];"
    again = "add.u32 %i, %i, 1; setp.lt.u32 %p1, %i, 2; @%p1 bra head;"
    store = "stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r4], {%r1};"
    return without_tries(fill(1024, 32), SYNC, rows, load, again, SYNC * fixed, store)


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        (read_of_an_accumulator_behind_a_guarded_one, "register-race"),
        (unfenced_write_before_a_guarded_one, "register-race"),
        (no_fence_after_either_of_two_moves, "register-race"),
        (no_fence_after_the_other_move, "register-race"),
        (operand_replaced_by_its_neighbour, "register-race"),
        (operand_restored_by_a_guarded_copy, "register-race"),
        (chained_product_of_its_own_accumulator, "register-race"),
        (early_read_under_a_reused_predicate, "launch-race"),
        (idle_lane_that_hands_a_write_on, "data-race"),
        (unwritten_address_in_a_tensor_map, "uninitialized"),
        (tile_whose_lanes_give_two_addresses, "divergence"),
    ],
)
def test_the_fault_is_found_and_its_twin_is_proved(kernel, kind):
    assert kernel(fixed=False) == kind
    assert kernel(fixed=True) == "proved"


def test_a_fence_behind_a_branch_serves_a_chain_of_products():
    fence = when("%n", "lt", 100, REGISTER_FENCE)
    assert warpgroup("mov.b32 %f0, 0;", fence, multiply(), multiply(), COMMIT, WAIT) == "proved"


def test_a_guarded_early_read_does_not_hide_the_warning_for_a_plain_one():
    load = "ld.global.u32 %y, [%own];"
    assert without_tries(NEVER, f"@%p1 {load}", load, "griddepcontrol.wait;", OUT) == "proved, launch-race"


@pytest.mark.parametrize("kernel", [register_that_only_a_failed_try_sets, matrix_store_that_depends_on_a_later_load])
def test_the_fault_keeps_the_proof_open_and_its_twin_is_proved(kernel):
    assert not kernel(fixed=False).startswith("proved")
    assert kernel(fixed=True) == "proved"
