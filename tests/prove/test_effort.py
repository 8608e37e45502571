"""What a report says when the time runs out. The clock counts the search's steps, so no test depends on speed."""

import itertools
from types import SimpleNamespace

import pytest
from faults import WRITE
from kernels import SYNC, lines, load, repeat, spin, thread, verify, when

from fenceproof.prove import search
from fenceproof.reductions import Reduction

EVERY_STAGE = "rem.u32 %r1, %i, 61; mad.lo.u32 %r1, %r1, 128, %mine; st.shared.u32 [%r1], %tid_;"
SLOW = {
    "cases of a parameter": (
        lines("fence.proxy.async; mad.lo.u32 %r1, %n, 4, %mine;", "st.shared.u32 [%r1], %tid_;"),
        {"n": (0, 500)}, "st.shared", "on parameter 2", '[params]\n"2" = {',
    ),
    "states of a loop": (
        repeat(1000, EVERY_STAGE, SYNC), {}, "setp.ge", "this loop was followed through", "trip count"
    ),
    "orders of a flag": (
        lines(WRITE, thread(0, "red.release.gpu.global.add.u32 [%flags], 1;",
                            spin("ld.acquire.gpu.global.u32 %x, [%flags];", "lt", 6))),
        {"grid": 6}, "[%flags]", "orders of this access", "smaller grid",
    ),
    "cases of data": (
        lines(*(lines(f"ld.global.u32 %r1, [%buffer+{4 * k}];", when("%r1", "eq", 0, SYNC)) for k in range(12)), WRITE),
        {}, "bra", "on data", "small ranges",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", SLOW)
def test_the_time_limit_names_a_line_and_a_remedy(name, monkeypatch):
    body, launch, instruction, cause, remedy = SLOW[name]
    ticks = itertools.count()
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: 0 if next(ticks) < 80 else float("inf")))
    result = verify("fast", body, without=[Reduction.TRIES, Reduction.ARRAYS], **launch)
    (reason,) = result.reasons
    assert result.verdict == "unknown"
    assert reason.cause.startswith("the time limit was reached")
    assert cause in reason.cause
    assert remedy in reason.remedy
    assert instruction in load(body, **launch)[0].text.splitlines()[reason.ptx_line - 1]


@pytest.mark.parametrize("rereads", [True, False])
def test_the_time_limit_names_the_doubt_that_made_the_search_slow(rereads, monkeypatch):
    read = when("%i", "gt", 0, "ld.shared.u32 %r2, [%r1]; st.global.u32 [%own], %r2;") if rereads else ""
    write = thread(0, "st.shared.u32 [%r1], %i;")
    sweep = repeat("%n", "mad.lo.u32 %r1, %j, 4, %data;", read, SYNC, write, SYNC, counter="%j")
    ticks = itertools.count()
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: 0 if next(ticks) < 900 else float("inf")))
    start = "fence.proxy.async; ld.param.u32 %r5, [map];"
    result = verify("fast", start + repeat("%r5", sweep), n=(1, 256), without=[Reduction.TRIES, Reduction.ARRAYS])
    causes = [reason.cause for reason in result.reasons]
    assert causes[-1].startswith("the time limit was reached")
    assert causes[0].startswith("a possible uninitialized") == rereads
