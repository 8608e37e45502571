"""Helpers for the interpreter's tests: `import interpreting`."""

import math
import re
from itertools import product

import support

from fenceproof.model import load_model
from fenceproof.oracles.interpret.program import Program
from fenceproof.oracles.interpret.schedule import Policy, Run
from fenceproof.oracles.interpret.violations import Log
from fenceproof.oracles.interpret.world import World
from fenceproof.results import Witness

MODELS = {name: load_model(name) for name in ("default", "strict")}


def witness_for(launch, **fields):
    """The whole grid, or else one cluster."""
    grid = launch.grid or launch.cluster
    return Witness(grid, tuple(index[::-1] for index in product(*map(range, grid[::-1]))), **fields)


def finish(text, spec="", model="default", policy=None, **fields):
    """The machine after one run."""
    _, kernel, launch = support.load(text, spec)
    world = World(kernel, launch, MODELS[model], witness_for(launch, **fields))
    run = Run(Program(kernel), world, Log(MODELS[model]), policy or Policy(), math.inf)
    run.finish()
    return run.machine


SHARED = ".shared .align 1024 .b8 tile[8192]; .shared .align 8 .b64 bar[2]; .shared .align 16 .b32 slot[4];"
PROLOGUE = """mov.u32 %r0, %tid.x; mov.u32 %r1, tile; mov.u32 %r2, bar; mov.u32 %r3, %ctaid.x;
ld.param.u64 %rd0, [data]; ld.param.u64 %rd1, [flag];
setp.eq.u32 %p0, %r0, 0; setp.eq.u32 %p1, %r0, 32; setp.lt.u32 %p2, %r0, 32; setp.eq.u32 %p3, %r3, 0;
not.pred %p4, %p3; and.pred %p4, %p4, %p0; and.pred %p3, %p3, %p0; setp.eq.u32 %p5, %r0, 1;
"""


def launch_of(body, threads=64, ctas=1, cluster=1, spec=""):
    """PTX and spec of a kernel with `tile` (in %r1), `bar` (%r2), `slot`, and the buffers %rd0 and %rd1 (zeroed).

    %p0 holds in thread 0, %p5 in thread 1, %p1 in thread 32 and %p2 in warp 0; %p3 in thread 0 of CTA 0 and %p4 in
    thread 0 of the others. `WAIT(parity)` and `WAIT(parity, modifiers)` spin on `bar`.
    """
    wait = r"{ again: mbarrier.try_wait.parity\2.shared.b64 %p9, [bar], \1; @!%p9 bra again; }"
    body = re.sub(r"WAIT\((\d),? ?([.\w]*)\)", wait, body)
    params = ".param .u64 data, .param .u64 flag, .param .align 64 .b8 map[128]"
    text = support.kernel_text(PROLOGUE + body, threads=threads, params=params, before=SHARED, target="sm_100a")
    launch = f"[launch]\ngrid = [{ctas}, 1, 1]\ncluster = [{cluster}, 1, 1]\n"
    return text, launch + "[params]\n0 = { buffer = 1024 }\n1 = { buffer = 16, fill = 0 }\n" + spec


def seen(body, model="default", **launch):
    """The kinds of the errors, and the patterns of the warnings."""
    violations = finish(*launch_of(body, **launch), model).log.violations()
    return {v.kind if v.severity == "error" else v.rule for v in violations}
