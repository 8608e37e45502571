"""A program's loops cut into tiles. The engine has reductions for nested loops, which must not change the verdict."""

import re
import time
from dataclasses import replace

import support

from differential.generator import generate
from fenceproof.model import load_model
from fenceproof.prove import verify_kernel

_HEAD = re.compile(r"loop(\d): setp.ge.u32 %p, %i, %n; @%p bra done\d;")
_TILED_HEAD = (
    r"mov.u32 %tile, 0; tile\1: setp.ge.u32 %p, %tile, %tiles; @%p bra done\1; mov.u32 %j, 0;"
    r" loop\1: setp.ge.u32 %p, %j, %n; @%p bra next\1;"
)
_TILED_TAIL = r"add.u32 %j, %j, 1; bra loop\1; next\1: add.u32 %tile, %tile, 1; bra tile\1;"


def _verdict(ptx, spec):
    loaded = support.load(ptx, re.sub(r"(?m)^[01] = \{ buffer = \d+ \}\n", "", spec))  # long loops would leave them
    return verify_kernel(*loaded, load_model(), deadline=time.monotonic() + 60).verdict


def plain_loops(seeds):
    """Programs with loops. Those with bulk stores are left out, as each costs the solver seconds."""
    programs = map(generate, seeds)
    return [p for p in programs if any(role.loop for role in p.roles) and "bulk.global" not in p.ptx]


def flat_and_tiled(program):
    """The verdicts for any number of iterations, and for any number of tiles of any length."""
    program = replace(program, trips=(0, 1000))
    tiled = re.sub(r"bra loop(\d);", _TILED_TAIL, program.ptx)
    tiled = _HEAD.sub(_TILED_HEAD, tiled).replace(".param .u32 trips", ".param .u32 trips, .param .u32 tiles")
    tiled = tiled.replace("mov.u32 %i, 0;", ".reg .b32 %tile, %tiles, %j; ld.param.u32 %tiles, [tiles]; mov.u32 %i, 0;")
    return _verdict(program.ptx, program.spec), _verdict(tiled, program.spec + "4 = { min = 0, max = 1000 }\n")
