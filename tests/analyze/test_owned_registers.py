"""The registers of a `wgmma` in flight, each misuse with a near twin."""

import pytest
from kernels import PROXY_FENCE, SYNC, descriptor, fill, lines, load, outcome, repeat, verify, when
from twins import Twins

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel
from fenceproof.repair import repair_kernel

FENCE, COMMIT = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"
WAIT, WAIT_FOR_OLDER = "wgmma.wait_group.sync.aligned 0;", "wgmma.wait_group.sync.aligned 1;"
USE, RELOAD = "st.global.f32 [%own], %f0;", "ld.shared.u32 %r1, [%mine];"


def multiply(first=0, n=8):
    results = ", ".join(f"%f{first + i}" for i in range(n // 2))
    opcode = f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16"
    return f"{opcode} {{{results}}}, {{%r1, %r2, %r3, %r4}}, %rd9, 1, 1, 1, 0;"


ISSUE = lines(FENCE, multiply(), COMMIT)


def twins(*body, flawed, sound):
    text = lines(fill(512, 128), PROXY_FENCE, SYNC, descriptor(), RELOAD, *body, WAIT)
    return Twins(text, flawed, sound, "register-race", {"threads": 128})


TWINS = {
    "read before the wait": twins(ISSUE, "HERE", USE, flawed="", sound=WAIT),
    "wait without a commit": twins(FENCE, multiply(), "HERE", WAIT, USE, COMMIT, flawed="", sound=COMMIT),
    "wait that leaves it in flight": twins(ISSUE, "HERE", WAIT_FOR_OLDER, USE, flawed="", sound=multiply(4) + COMMIT),
    "read of a copy": twins(ISSUE, "mov.f32 %f9, %f0;", "HERE", USE.replace("f0", "f9"), flawed="", sound=WAIT),
    "cleared": twins(ISSUE, "HERE mov.f32 %f0, 0f00000000;", flawed="", sound="mov.f32 %f9, %f0;"),
    "another shape": twins(ISSUE, "HERE", COMMIT, flawed=multiply(n=16), sound=multiply()),
    "A reloaded": twins(repeat("%n", RELOAD, ISSUE, "HERE"), flawed=WAIT_FOR_OLDER, sound=WAIT),
    "A moved in": twins(
        ISSUE, "ld.shared.u32 %r6, [%data]; mov.u32 %r7, %r1; mov.u32 %r1, HERE;", flawed="%r6", sound="%r7"
    ),
    "A set to the same": twins(
        "ld.shared.u32 %r6, [%data];", repeat("%n", "HERE mov.u32 %r2, %r6;", ISSUE),
        flawed="ld.shared.u32 %r6, [%mine];", sound="",
    ),
    "no fence": twins(ISSUE, WAIT, "add.f32 %f0, %f0, %f0; HERE", multiply(), COMMIT, flawed="", sound=FENCE),
    "wait on one path": twins(
        when("%n", "eq", 1, ISSUE), when("%n", "eq", "HERE", WAIT), USE, flawed="2", sound="1"
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TWINS)
def test_twins(name):
    TWINS[name].check()


def test_constants_need_only_the_first_fence():
    body = lines(
        fill(512, 128), PROXY_FENCE, SYNC, descriptor(), "HERE mov.f32 %f0, 0f00000000;", multiply(), COMMIT, WAIT
    )
    assert [outcome(verify("fast", body.replace("HERE", x), threads=128)) for x in ("", FENCE)] == [
        "register-race",
        "proved",
    ]


@pytest.mark.parametrize(("name", "added"), [("read before the wait", WAIT), ("no fence", FENCE)])
def test_repair(name, added):
    loaded, model = load(TWINS[name].body.replace("HERE", ""), threads=128), load_model("default")
    repair = repair_kernel(*loaded, model, verify_kernel(*loaded, model))
    assert repair.result.verdict == "proved"
    assert [part.code for change in repair.changes for part in change.parts] == [added]
