import shutil
import time
from dataclasses import replace
from itertools import pairwise

import pytest
from repair_examples import (
    COPY,
    EMPTY_SEQUENCE,
    EXCHANGE,
    FLAG,
    LOAD,
    RIGHT_LOAD,
    ROLES,
    STORE,
    STORE_IN_LOOP,
    STORES_AS_COPIES,
    assert_assembles,
    kernel,
    verified,
)
from support import line_of

from fenceproof.repair import advice_deadline, proof_seconds, repair_kernel, with_advice
from fenceproof.repair.advice import describe_repair
from fenceproof.results import Account, Coverage, KernelResult

FENCE, READ_WAIT = "fence.proxy.async.shared::cta;", "cp.async.bulk.wait_group.read 0;"
GPU_FENCE = "fence.acq_rel.gpu;"
LANES = EXCHANGE.replace("[%r3]", "[%r2+4]").replace("ld.shared", "setp.lt.u32 %p1, %r0, 31; @%p1 ld.shared")
PEER = """
st.shared.u32 [%r2], %r0;
barrier.cluster.arrive; barrier.cluster.wait;
mapa.shared::cluster.u32 %r5, %r2, 0;
ld.shared::cluster.u32 %r4, [%r5];
"""
DIVERGENT = "and.b32 %r4, %r0, 1; setp.eq.u32 %p1, %r4, 0;\n@%p1 bra past;\nbar.sync 0;\npast:\nbar.sync 0;"

# The kernel, its CTAs, and a piece of each instruction that the weakest repair writes.
FAULTS = {
    "barrier": (kernel(EXCHANGE), 1, ["bar.sync 0;"]),
    "warp barrier": (kernel(LANES), 1, ["bar.warp.sync"]),
    "proxy fence": (kernel(STORE, wait=READ_WAIT), 1, [f"@%p0 {FENCE}"]),
    "skipped fence": (kernel(EMPTY_SEQUENCE), 1, [FENCE]),
    "two roles": (kernel(ROLES) + '.file 1 "kernel.cu"\n', 1, ["bar.arrive 15, 64;", "bar.sync 15, 64;"]),
    "arrival of copies": (kernel(STORES_AS_COPIES), 1, ["; mbarrier.arrive.shared::cta.b64 _, [bar];"]),
    "bulk wait": (kernel(STORE, fence=FENCE), 1, [READ_WAIT]),
    "two faults": (kernel(STORE), 1, [FENCE, READ_WAIT]),
    "shallow wait": (kernel(COPY, wait="cp.async.wait_group 2;"), 1, ["cp.async.wait_group 1;"]),
    "no wait": (kernel(COPY), 1, ["cp.async.wait_group 1;"]),
    "init fence": (kernel(LOAD, **RIGHT_LOAD | {"fence": ""}), 1, ["fence.mbarrier_init"]),
    "count": (kernel(LOAD, **RIGHT_LOAD | {"count": "2"}), 1, ["[bar], 1;"]),
    "bytes": (kernel(LOAD, **RIGHT_LOAD | {"bytes": "512"}), 1, ["[bar], 256;"]),
    "predicate": (kernel(LOAD, **RIGHT_LOAD | {"guard": ""}), 1, ["%tid.x"]),
    "parity": (kernel(LOAD, **RIGHT_LOAD | {"parity": "1"}), 1, ["xor"]),
    "no spin": (kernel(LOAD, **RIGHT_LOAD | {"spin": ""}), 1, ["fp_spin"]),
    "barrier count": (kernel(EXCHANGE, barrier="barrier.sync 1, 96;"), 1, ["barrier.sync 1, 64;"]),
    "divergence": (kernel(DIVERGENT), 1, ["@%p1 barrier.sync 0;", "barrier.sync 0;"]),
    "acquire": (kernel(FLAG, release=GPU_FENCE), 2, [GPU_FENCE]),
    "both fences": (kernel(FLAG), 2, [GPU_FENCE, GPU_FENCE]),
    "plain flag": (kernel(FLAG.replace("st.relaxed.gpu", "st")), 2, ["st.relaxed.gpu", GPU_FENCE, GPU_FENCE]),
    "scope": (kernel(FLAG, release=GPU_FENCE, acquire="fence.acq_rel.cta;"), 2, [GPU_FENCE]),
    "exit": (kernel(PEER, ".reqnctapercluster 2"), 2, ["barrier.cluster.wait"]),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_weakest_repair_is_found_and_holds(name, tmp_path):
    text, ctas, expected = FAULTS[name]
    arguments = verified(text, ctas)
    assert arguments[-1].verdict == "violated"
    repair = repair_kernel(*arguments)
    written = [part.code for change in repair.changes for part in change.parts]
    assert len(written) == len(expected) and all(any(piece in code for code in written) for piece in expected)
    assert verified(repair.text, ctas)[-1].verdict in ("proved", "bounded")
    assert repair.text.count("\n") == text.count("\n")
    if shutil.which("ptxas"):
        assert_assembles(repair.text, tmp_path)


def test_a_fence_goes_outside_the_loop():
    text = kernel(STORE_IN_LOOP)
    (change,) = repair_kernel(*verified(text)).changes
    assert change.edits[0].start < text.index("top:")


def test_a_correct_kernel_is_left_alone():
    text = kernel(STORE, fence=FENCE, wait=READ_WAIT)
    repair = repair_kernel(*verified(text))
    assert (repair.text, repair.is_complete, repair.control, repair.proofs) == (text, True, None, 0)


def test_a_wrong_address_is_not_papered_over():
    text = kernel("st.shared.u32 [%r2+2], 0;")
    repair = repair_kernel(*verified(text))
    assert (repair.text, repair.is_complete, repair.control) == (text, False, None)


def test_advice_names_the_line_and_changes_nothing_else():
    text = kernel(EXCHANGE).replace("ld.shared", ".loc 1 23 5\nld.shared") + '.file 1 "src/kernel.cu"\n'
    arguments = verified(text)
    result, repair = arguments[-1], repair_kernel(*arguments)
    advised = with_advice(result, repair)
    assert advised.verdict == "violated" and advised.findings[0].sites == result.findings[0].sites
    assert advised.findings[0].fix == describe_repair(repair)
    assert f"kernel.cu:23 (PTX line {line_of(text, 'ld.shared')}): before this line, add" in describe_repair(repair)
    assert "__syncthreads();" in describe_repair(repair)


def test_past_the_deadline_nothing_is_proved_and_the_advice_stays():
    arguments = verified(kernel(EXCHANGE))
    repair = repair_kernel(*arguments, deadline=time.monotonic())
    assert (repair.proofs, repair.out_of_time) == (0, True)
    assert with_advice(arguments[-1], repair) == arguments[-1]


@pytest.mark.parametrize(("confirmation", "proofs"), [(0, 0), (399, 1)])
def test_no_change_is_tried_if_the_time_left_is_too_short_for_its_proof(confirmation, proofs):
    slow = KernelResult("k.ptx", "k", "violated", seconds=400, stage_seconds={"confirmation": confirmation})
    limits = {"deadline": time.monotonic() + 600, "proof_seconds": proof_seconds(slow)}
    assert repair_kernel(*verified(kernel(EXCHANGE)), **limits).proofs == proofs


def test_the_advice_budget_is_small_and_within_the_deadline():
    slow = KernelResult("k.ptx", "k", "violated", seconds=100)
    assert advice_deadline(slow, None) <= time.monotonic() + 10
    assert advice_deadline(slow, 5.0, thorough=True) == 5.0


def test_all_copies_of_an_unrolled_line_change_together():
    rounds = ".loc 1 7 1\nst.shared.u32 [%r2], %r0;\n.loc 1 8 1\nld.shared.u32 %r4, [%r3];\n.loc 1 9 1\nbar.sync 0;\n"
    (change,) = repair_kernel(*verified(kernel(rounds * 3) + '.file 1 "kernel.cu"\n')).changes
    assert len(change.edits) == 3


def test_each_of_two_errors_is_isolated_by_repairing_the_other():
    repair = repair_kernel(*verified(kernel(STORE)))
    left = [[(f.kind, f.sites[0].ptx_line) for f in verified(text)[-1].findings] for text in repair.isolated.values()]
    assert sorted(kind for ((kind, _),) in left) == ["data-race", "proxy-race"]
    assert [line for ((_, line),) in left] == [sites[0].ptx_line for sites in repair.isolated]
    assert not repair_kernel(*verified(kernel(EXCHANGE))).isolated


@pytest.mark.parametrize(("other_call", "line"), [(5, "stage.h:30"), (6, "kernel.cu:5")])
def test_advice_names_a_librarys_line_only_if_the_kernel_is_one_call_of_it(other_call, line):
    def at(call):
        frames = [(1, call), (2, 20), (3, 30), (4, 40)]
        inlined = (f".loc {f} {n} 1, function_name name, inlined_at {g} {m} 1\n" for (g, m), (f, n) in pairwise(frames))
        return f".loc 1 {call} 1\n{''.join(inlined)}"

    body = f"{at(other_call)}bar.sync 0;\n{at(5)}bar.warp.sync -1;{EXCHANGE}"
    names = ("kernel.cu", "gemm.h", "stage.h", "arch.h")
    text = kernel(body) + "".join(f'.file {number} "{name}"\n' for number, name in enumerate(names, 1))
    assert line in describe_repair(repair_kernel(*verified(text)))


def test_a_repair_that_cannot_be_proved_is_a_control_but_no_advice():
    arguments = verified(kernel(EXCHANGE + 'bar.sync 0;\n.pragma "nounroll"; unheard.of %r4;'))
    repair = repair_kernel(*arguments)
    assert (repair.result.verdict, repair.is_complete, repair.control) == ("unknown", False, repair.text)
    assert with_advice(arguments[-1], repair) == arguments[-1]


def test_a_fence_is_kept_although_a_hang_shows_behind_it():
    arguments = verified(kernel(STORE + "barrier.sync 1, 32;\nmbarrier.arrive.shared.b64 _, [bar];", wait=READ_WAIT))
    race, repair = arguments[-1].findings[0], repair_kernel(*arguments)
    assert (race.kind, repair.result.verdict, repair.control) == ("proxy-race", "violated", None)
    assert FENCE in repair.control_for(race) and repair.control_for(repair.result.findings[0]) is None


def test_a_proof_that_leaves_the_fault_open_is_no_repair(monkeypatch):
    """Here the engine calls every change proved, with both accesses unchecked."""
    arguments = verified(kernel(FLAG), 2)
    result = arguments[-1]
    accounts = tuple(Account(site, "open") for site in result.findings[0].sites)
    hollow = replace(result, verdict="proved", findings=(), coverage=Coverage(instructions=accounts))
    monkeypatch.setattr("fenceproof.repair.trial.verify_until", lambda *_, **__: hollow)
    repair = repair_kernel(*arguments)
    assert repair.text.count(GPU_FENCE) == 2


def test_a_change_that_trades_a_hang_for_another_fault_is_no_repair_in_part():
    """Several changes end the hang, and the stray read behind it hides which one is right."""
    text = kernel(LOAD + "ld.shared.u32 %r5, [%r3+4096];", **RIGHT_LOAD | {"count": "2"})
    assert not repair_kernel(*verified(text)).changes


def test_only_a_proof_speaks_for_the_other_parity():
    body = LOAD + 'bar.sync 0;\n.pragma "nounroll"; unheard.of %r4;'
    repair = repair_kernel(*verified(kernel(body, **RIGHT_LOAD | {"parity": "1"})))
    assert all("parity" not in change.summary for change in repair.changes)


def test_for_a_slow_kernel_the_witness_rules_changes_out_before_any_proof():
    *arguments, result = verified(*FAULTS["exit"][:2])
    quick, slow = (repair_kernel(*arguments, replace(result, seconds=seconds)) for seconds in (0.1, 3.0))
    assert slow.text == quick.text and slow.is_complete
    assert slow.proofs < quick.proofs
