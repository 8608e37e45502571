"""Flags that only something outside the launch can raise. Each read of one may give any value."""

from __future__ import annotations

import re

from fenceproof.oracles.exact.events import Scope
from fenceproof.oracles.exact.formula import equal
from fenceproof.oracles.exact.program.unroll import Program
from fenceproof.oracles.exact.protocol.suspects import Rank
from fenceproof.oracles.exact.protocol.timelines import Encoding
from fenceproof.ptx.syntax import Instruction

_ACQUIRES = re.compile(r"membar\.|fence\.(?!release|proxy|mbarrier_init)")
_READS_DATA = re.compile(r"ld\.(?!.*(param|shared|const|volatile|relaxed|acquire))|cp\.async.*shared.*\.global")
_TELLS_OTHERS = re.compile(r"(bar|barrier|mbarrier|atom|red|st)\.")


def encode_outside_flags(encoding: Encoding, plain: str) -> None:
    """Under `plain` each keeps the value that it has at launch, which a witness can give."""
    program, own = encoding.program, set(encoding.threads)
    unprotected: dict[Instruction, bool] = {}
    for access, thread in encoding.footprints.outside.items():
        if thread not in own or access.loaded is None:
            continue
        span, instruction = access.span, access.instruction
        contents = encoding.term(program.inputs.contents(span, instruction.line), 8 * span.size)
        encoding.formula.require(equal(encoding.term(access.loaded), contents), plain)
        program.context.assumptions[f"something outside the launch ends each wait on {span.region.label}"] = None
        if not access.acquire or access.scope < Scope.SYS:
            program.context.assumptions[f"a wait on {span.region.label} acquires at the scope of its writer"] = None
        if instruction not in unprotected:
            unprotected[instruction] = not access.acquire and _data_can_follow(program, instruction)
        if unprotected[instruction]:
            actor, happens = encoding.place(access, thread, None, "polls")
            what = "data that is read after a wait, with no acquire, on a flag from outside the launch"
            encoding.suspect(Rank.UNFOLLOWED, "", what, happens, actor)


def _data_can_follow(program: Program, poll: Instruction) -> bool:
    """Whether the thread can read data, or let another do so, before a fence."""
    unfenced = program.flow.reachable([poll], lambda i: not i.guard and bool(_ACQUIRES.match(i.opcode)))
    readers = program.kernel.instructions if any(_TELLS_OTHERS.match(i.opcode) for i in unfenced) else unfenced
    return any(_READS_DATA.match(instruction.opcode) for instruction in readers)
