import subprocess
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
from replay_examples import BODY, SPEC, example, ptx, step, unfenced_store
from support import load, needs_ptxas

from fenceproof.ptx import parse
from fenceproof.repair import opcodes
from fenceproof.replay import helpers, read_counterexample
from fenceproof.replay.plans import plan, search_spaces
from fenceproof.replay.program import programs
from fenceproof.replay.rewrite import counterparts, instructions_of, positions
from fenceproof.replay.search import guesses
from fenceproof.replay.steering import Steering

FLAG = """
ld.param.u64 %rd0, [source]; ld.param.u64 %rd1, [target];
st.global.u32 [%rd1], 1;
st.relaxed.gpu.global.u32 [%rd0], 1;
spin: ld.relaxed.gpu.global.u32 %r0, [%rd0+4]; setp.eq.u32 %p0, %r0, 0; @%p0 bra spin;
ld.global.u32 %r1, [%rd1+4];
"""
PRODUCT = """
ld.param.u64 %rd0, [source]; mov.u32 %r0, bar;
top:
{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, /* a comment */ [%r0], 0; @!done bra again; }
wgmma.fence.sync.aligned;
wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%f0, %f1, %f2, %f3}, %rd0, %rd0, 1, 1, 1, 0, 0;
wgmma.commit_group.sync.aligned;
wgmma.wait_group.sync.aligned 1;
st.shared.u32 [tile], 0;
add.u32 %r1, %r1, 1; setp.lt.u32 %p0, %r1, 9; @%p0 bra top;
wgmma.wait_group.sync.aligned 0; st.global.v4.f32 [%rd0], {%f0, %f1, %f2, %f3};
"""
MAP = "ld.param.u64 %rd0, [source];\ntensormap.replace.tile.global_address.global.b1024.b64 [%rd0], %rd0;\n" + BODY


def race(body, first, second, kind="data-race", threads=(0, 33), cta=0, late=False, spec=SPEC, **options):
    text = ptx(body, **options)
    steps = step(text, first, threads[:1]), step(text, second, threads[1:], cta, occurrence=2, completion=late)
    return example(text, kind, *steps, spec=spec)


EXAMPLES = {
    "store": unfenced_store,
    "reuse": lambda: race(BODY, "st.shared", "cp.async.bulk.global", late=True),
    "flag": lambda: race(FLAG, "ld.global", "st.global", "scope-race", cta=1, target="sm_80"),
    "product": lambda: race(PRODUCT, "st.shared", "wgmma.mma", late=True),
    "map": lambda: race(MAP, "cp.async.bulk.global", "tensormap", "proxy-race"),
    "cluster": lambda: race(BODY, "ld.global", "st.shared", cta=1, directives=".reqnctapercluster 2"),
}


def steerings(example):
    return {steering.name: steering for steering in plan(example, parse(example.ptx))}


def rewritten(example):
    subject, _ = programs(example)
    yield subject.batch(Steering("none"), 1, marks=True).ptx
    yield from (subject.batch(steering, 1).ptx for steering in steerings(example).values())
    for space in search_spaces(example, subject.module):
        yield subject.batch(next(guesses(space, Random(0))), 1, observes=True).ptx


def assemble(text, folder):
    (folder / "k.ptx").write_text(text)
    done = subprocess.run(["ptxas", "-arch=sm_90a", "k.ptx"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@needs_ptxas
@pytest.mark.parametrize("name", EXAMPLES)
def test_every_rewritten_kernel_assembles_with_no_wait_that_would_hide_a_fault(name, tmp_path):
    for text in rewritten(EXAMPLES[name]()):
        assert "serialized" not in assemble(text, tmp_path)


@needs_ptxas
def test_the_helper_kernels_assemble(tmp_path):
    for text in (helpers.COMPARE, helpers.EARLIER_LAUNCH, *map(helpers.sentry, helpers.SENTRY_THREADS)):
        assert "error" not in assemble(text, tmp_path)


@pytest.mark.parametrize("name", EXAMPLES)
def test_steering_keeps_the_kernels_instructions_and_adds_no_ordering_among_them(name):
    example = EXAMPLES[name]()
    module = parse(example.ptx)
    own = [example.ptx[slice(*i.span)] for i in instructions_of(module)]
    for text in rewritten(example):
        left, steered = list(own), parse(text)
        for instruction in instructions_of(steered):
            if left and steered.text[slice(*instruction.span)] == left[0]:
                left.pop(0)
            elif len(left) < len(own):
                for family in (opcodes.FENCE, opcodes.BARRIER, opcodes.ARRIVE, opcodes.PHASE_WAIT):
                    assert not family.match(instruction.opcode)
                assert "acquire" not in instruction.opcode and "release" not in instruction.opcode
        assert not left


@pytest.mark.parametrize(("name", "exits"), [("store", 1), ("flag", 2), ("product", 2)])
def test_each_spin_gets_a_watchdog(name, exits):
    text = programs(EXAMPLES[name]())[0].batch(Steering("none"), 1).ptx
    assert [i.opcode for i in instructions_of(parse(text))].count("exit") == exits  # one is the dry launch's


@pytest.mark.parametrize(
    ("name", "steering"),
    [
        ("store", "queued shared stores"),
        ("reuse", "busy copy unit"),
        ("flag", "primed L1"),
        ("product", "queued wgmma"),
        ("map", "primed tensor map"),
    ],
)
def test_a_steering_is_planned_only_for_its_kind_of_site(name, steering):
    assert steering in steerings(EXAMPLES[name]())
    other = "product" if name in ("store", "reuse") else "reuse"
    assert steering not in steerings(EXAMPLES[other]())


def test_steerings_that_differ_in_amounts_and_warps_share_their_ptx():
    subject, _ = programs(unfenced_store())
    some, every = (steerings(unfenced_store())[f"queued shared stores{end}"] for end in ("", ", all warps"))
    assert subject.batch(some, 1).ptx == subject.batch(every, 1).ptx
    assert (some.dials, every.dials) == ([(32, 0b10)], [(32, 0xFFFFFFFF)])


def test_a_register_race_gets_a_slow_wgmma():
    assert "queued wgmma" in steerings(race(PRODUCT, "st.shared", "wgmma.mma", "register-race"))
    assert "queued wgmma" not in steerings(race(PRODUCT, "st.shared", "wgmma.mma"))


@needs_ptxas
def test_a_tensor_map_is_fetched_ahead_of_a_copy_that_must_be_quick(tmp_path):
    example = read_counterexample(Path(__file__).parent / "version-1.json")
    texts = [programs(example)[0].batch(steerings(example)[name], 1).ptx for name in ("none", "queued shared stores")]
    assert [text.count("prefetch.tensormap") for text in texts] == [0, len(example.witness.tensor_maps)]
    assemble(texts[1], tmp_path)


def test_a_launch_race_gets_an_earlier_launch():
    planned = steerings(race(BODY, "ld.global", "st.shared", "launch-race")).values()
    assert [steering.overlaps for steering in planned] == [False, True]


@pytest.mark.parametrize(("threads", "is_bounded"), [(1024, True), (256, False)])
def test_a_large_cta_keeps_to_its_share_of_the_registers(threads, is_bounded):
    text = ptx().replace(".reqntid 64", "")
    subject, _ = programs(example(text, "deadlock", spec=f"[launch]\nblock = [{threads}, 1, 1]"))
    assert (parse(subject.batch(Steering("none"), 1).ptx).entries[0].maxntid is not None) == is_bounded


def test_an_observed_load_is_not_used_until_it_runs_again_or_the_thread_exits():
    subject, _ = programs(race(FLAG, "ld.global", "st.global", target="sm_80"))
    opcodes = [i.opcode for i in instructions_of(parse(subject.batch(Steering("none"), 1, observes=True).ptx))]
    rest = opcodes[opcodes.index("ld.global.u32") + 1 :]
    assert rest[-2:] == ["red.relaxed.gpu.global.add.u32", "ret"] and [i.line for i in subject.racing_loads]
    assert not programs(race(FLAG, "ld.relaxed", "st.global", target="sm_80"))[0].racing_loads


def test_the_warp_of_the_later_access_is_not_slowed():
    (nudge,) = steerings(unfenced_store())["queued shared stores"].nudges
    assert nudge.who.threads == tuple(range(32, 64))


@pytest.mark.parametrize(("steering", "held"), [("delay", tuple(range(32, 64))), ("delay lanes", (33,))])
def test_a_delay_holds_the_last_steps_warp_and_then_only_its_lanes(steering, held):
    (nudge,) = steerings(race(BODY, "ld.global", "st.shared"))[steering].nudges
    assert (nudge.who.threads, nudge.who.occurrence) == (held, 2)


def test_a_warp_is_not_split_at_an_aligned_instruction():
    assert "delay lanes" not in steerings(race(BODY, "ld.global", "bar.sync"))


@pytest.mark.parametrize(
    ("name", "cta", "rank"), [("reuse", None, None), ("cluster", None, 1), ("flag", (1, 0, 0), None)]
)
def test_a_delay_names_no_more_of_its_cta_than_it_must(name, cta, rank):
    (nudge,) = steerings(EXAMPLES[name]())["delay"].nudges
    assert (nudge.who.cta, nudge.who.rank) == (cta, rank)


def test_a_delay_stays_out_of_a_run_of_wgmma():
    example = EXAMPLES["product"]()
    (nudge,) = steerings(example)["delay"].nudges
    assert positions(parse(example.ptx))[nudge.position].opcode.startswith("wgmma.fence")


@pytest.mark.parametrize("extra", ["fence.proxy.async; ", "fence.proxy.async;\n\n"])
def test_the_control_is_steered_at_the_same_instructions(extra):
    module, control = load(ptx())[0], load(ptx(BODY.replace("st.shared", extra + "st.shared")))[0]
    found = counterparts(module, control)
    assert all(found[position].opcode == instruction.opcode for position, instruction in positions(module).items())


def test_sites_that_the_ptx_lacks_leave_only_general_steering():
    example = unfenced_store()
    assert list(steerings(replace(example, ptx="\n\n\n" * 9 + example.ptx))) == [
        "none",
        "slow odd warps",
        "slow even warps",
        "random delays",
    ]


def test_the_scratch_is_counted_from_where_the_kernels_dynamic_memory_starts():
    text = ptx().replace(".shared .align 128", ".extern .shared .align 1024 .b8 own[]; .shared .align 128", 1)
    steered = parse(programs(example(text, "deadlock"))[0].batch(Steering("none"), 1).ptx)
    assert [variable.align for variable in steered.variables if variable.size is None] == [1024, 1024]
