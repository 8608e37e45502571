"""Multiples of a divisor that is a parameter."""

import time
from random import Random

import pytest
import support
from kernels import outcome

from fenceproof.isa.integer import magnitude
from fenceproof.model import load_model
from fenceproof.prove import verify_kernel
from fenceproof.prove.divisions import DividingSolver
from fenceproof.smt import Z3Session
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import ratio, substitute
from fenceproof.terms.term import atom, forget, symbols_of


def tail_of_a_sequence(size):
    """CTAs share out the tiles of equally long sequences, and each marks how many rows its tile has."""
    return f"""
    .shared .align 4 .b8 rows[{size}];
    ld.param.u32 %r1, [tokens]; ld.param.u32 %r2, [sequences]; mov.u32 %r3, %ctaid.x;
    div.s32 %r4, %r1, %r2; add.s32 %r5, %r4, 15;
    shr.s32 %r6, %r5, 31; shr.u32 %r6, %r6, 28; add.s32 %r6, %r5, %r6; shr.s32 %r7, %r6, 4;
    div.s32 %r8, %r3, %r7; mul.lo.s32 %r9, %r8, %r7; sub.s32 %r10, %r3, %r9;
    setp.ge.s32 %p1, %r10, %r7; @%p1 exit;
    shl.b32 %r11, %r10, 4; sub.s32 %r12, %r4, %r11; min.s32 %r13, %r12, 16;
    mov.u32 %r14, rows; mad.lo.s32 %r15, %r13, 4, %r14; st.shared.u32 [%r15], 1;
    """


@pytest.mark.parametrize(("size", "expected"), [(68, "proved"), (64, "out-of-bounds")])
def test_a_remainder_by_a_parameter_bounds_an_index(size, expected):
    text = support.kernel_text(tail_of_a_sequence(size), threads=1, params=".param .u32 tokens, .param .u32 sequences")
    result = verify_kernel(*support.load(text), load_model("default"), deadline=time.monotonic() + 120)
    assert outcome(result) == expected


@pytest.mark.parametrize(("times", "plus", "count"), [(1, 0, 2), (-1, 1, 2), (2, 0, 1)])
def test_the_lemmas_hold_for_numbers(times, plus, count):
    forget()
    x, d = (atom("input", (), -1000, 1000, name) for name in "xd")
    size = ratio(magnitude(x), magnitude(d))
    quotient = t.select(t.equal(t.less(x, 0), t.less(d, 0)), size, t.scale(size, -1))
    quotient = atom("named", (quotient,), -1000, 1000)
    value = t.add(t.scale(t.mul(quotient, d), times), t.scale(x, plus))
    named = atom("named", (value,), -(1 << 30), 1 << 30).parts[0][0]
    lemmas, dice = DividingSolver(Z3Session(None, None))._lemmas(named), Random(0)
    assert len(lemmas) == count
    for _ in range(200):
        numbers = {symbol: dice.randint(-20, 20) for symbol in sorted(symbols_of([x, d]), key=str)}
        assert all(substitute(lemma, numbers) == 1 for lemma in lemmas)
