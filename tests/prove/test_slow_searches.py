"""What a slow search does without, and how it says so."""

import pytest
from kernels import PROXY_FENCE, SYNC, arrive, expect, lines, outcome, set_up, thread, verify, wait

from fenceproof.machine.run import NO_OVERFLOW
from fenceproof.prove import engine

BOX = '[[tensor_map]]\nparam = "3"\nbox = [32]\nelement_bytes = 4\n'
LOAD = "cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [%data], [%rd20, {%x}], [%bars];"
STORE = "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%rd20, {%x}], [%data]; cp.async.bulk.commit_group;"


@pytest.fixture
def impatient(monkeypatch):
    return lambda: monkeypatch.setattr(engine, "_SLOW_PROOF", 1)


def in_place(spec=""):
    change = "ld.shared.u32 %y, [%mine]; st.shared.u32 [%mine], %y;"
    start = lines(set_up(1), "shl.b32 %x, %cta, 5;", thread(0, expect(0, 128), LOAD), wait(0), change, PROXY_FENCE)
    return verify("fast", lines(start, SYNC * 80, thread(0, STORE, "cp.async.bulk.wait_group 0;")), grid=4, spec=spec)


def test_a_tensor_that_is_updated_in_place_is_named_as_unchecked(impatient):
    assert not in_place().unchecked_buffers
    impatient()
    assert (outcome(result := in_place()), len(result.unchecked_buffers)) == ("proved", 1)
    assert any("is not checked" in assumption for assumption in result.assumptions)


def test_one_whose_map_the_spec_gives_is_always_checked(impatient):
    impatient()
    assert (outcome(result := in_place(BOX)), result.unchecked_buffers) == ("proved", ())


def from_any_start(last="%r2"):
    """Two threads take turns from a start that a table gives, up to `n` steps further."""
    start = "ld.global.u32 %r1, [%rd20]; mul.lo.u32 %r1, %r1, %cta; add.s32 %r2, %r1, %n; add.s32 %r3, %r2, 1;"

    def steps(name, end, *step):
        test = f"mov.u32 %j, %r1; {name}: setp.ge.s32 %p1, %j, {end}; @%p1 bra {name}_end;"
        return lines(test, *step, f"xor.b32 %x, %x, 1; add.s32 %j, %j, 1; bra {name}; {name}_end:")

    first, second = steps("a", "%r2", arrive(0), wait(1, "%x")), steps("b", last, wait(0, "%x"), arrive(1))
    return verify(
        "fast", lines(set_up(1, 1), start, thread(0, first), thread(32, second)), threads=64, grid=None, n=(0, 999)
    )


def test_sums_are_taken_not_to_overflow(impatient):
    assert NO_OVERFLOW not in from_any_start().assumptions
    impatient()
    assert outcome(result := from_any_start()) == "proved"
    assert NO_OVERFLOW in result.assumptions
    assert outcome(from_any_start(last="%r3")) == "deadlock"
