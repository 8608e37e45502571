"""Traps and assumptions must leave something to prove."""

import pytest
from kernels import SYNC, cta, lines, outcome, thread, verify, when


def asserts_block(size):
    return lines("mov.u32 %y, %ntid.x;", when("%y", "ne", size, "trap;"))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (lines(SYNC, "{}"), "every execution ends in a trap"),
        (lines(SYNC, thread(1, "{}")), "every execution ends in a trap"),
        (lines(SYNC, cta(1, "{}")), "every execution ends in a trap"),
        (lines(SYNC, when("%n", "eq", 1, "{}", SYNC)), "could come to this synchronization"),
        (lines(SYNC, when("%n", "eq", 1, thread(1, "{}"), "bar.sync 1;")), "could come to this synchronization"),
    ],
)
def test_an_assertion_that_always_fails(template, cause):
    wrong, right = (verify("exact", template.format(asserts_block(size)), threads=2, grid=2) for size in (128, 2))
    assert cause in outcome(wrong) and wrong.reasons[0].ptx_line
    assert outcome(right) == "proved"


def test_a_trap_for_some_inputs_is_an_assumption():
    result = verify("exact", lines(when("%n", "eq", 1, "trap;"), SYNC), threads=2)
    assert result.verdict == "proved" and any("`trap`" in assumption for assumption in result.assumptions)


def test_a_spec_that_leaves_no_synchronization():
    body = when("%n", "eq", 50, SYNC)
    assert "none of the kernel's" in outcome(verify("exact", body, n=(0, 99), spec='assume = ["p2 != 50"]'))
    assert outcome(verify("exact", body, n=(0, 99))) == "proved"
