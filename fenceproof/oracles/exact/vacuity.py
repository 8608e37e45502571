"""A proof says nothing of synchronization that traps or assumptions keep every execution from."""

from __future__ import annotations

import re
from collections.abc import Sequence

from fenceproof.errors import Undecided
from fenceproof.oracles.exact.formula import TRUE, all_of, and_, any_of, not_
from fenceproof.oracles.exact.program import operations as ops
from fenceproof.oracles.exact.program.unroll import Program
from fenceproof.oracles.exact.protocol.meetings import grouped
from fenceproof.oracles.exact.protocol.timelines import Encoding
from fenceproof.oracles.exact.solving import Solver
from fenceproof.ptx.syntax import Instruction

_SYNCHRONIZES = re.compile(r"(bar|barrier|mbarrier|fence|membar|cp|atom|red|st\.async)\.|st\..*(volatile|rel)")
_REMEDY = "check the block size, the grid and the parameters in the spec"


def refuse_vacuous_proof(program: Program, encodings: Sequence[Encoding], solver: Solver) -> None:
    """The encodings have no error, and no loop of theirs is cut."""
    entry = program.kernel.instructions[:1]
    wanted = [instruction for instruction in program.flow.reachable(entry) if _SYNCHRONIZES.match(instruction.opcode)]
    for encoding in encodings:
        trap = next((point for point in encoding.points(ops.Stall) if point.operation.cause == "trap"), None)
        if trap and not _can(solver, encoding, _finishes(encoding)):
            raise Undecided("every execution ends in a trap", trap.operation.instruction.line, _REMEDY)
    behind = program.flow.reachable(_failing_tests(encodings, solver))
    for instruction in (instruction for instruction in wanted if instruction in behind):
        if not any(_can(solver, e, and_(_goal(e, instruction), _runs_any(e, {instruction}))) for e in encodings):
            raise Undecided("every execution that could come to this synchronization traps", instruction.line, _REMEDY)
    if wanted and not any(_can(solver, encoding, _runs_any(encoding, set(wanted))) for encoding in encodings):
        raise Undecided("under the assumptions, none of the kernel's synchronization runs", wanted[0].line, _REMEDY)


def _can(solver: Solver, encoding: Encoding, claim: str) -> bool:
    return claim == TRUE or solver.satisfiable(encoding.formula, claim)


def _finishes(encoding: Encoding) -> str:
    return all_of(encoding.graph.reached[timeline.exit] for timeline in encoding.timelines.values())


def _goal(encoding: Encoding, instruction: Instruction) -> str:
    """How far an execution must get for a run of `instruction` to count. None finishes that has a failing spin."""
    return TRUE if instruction in encoding.program.flow.in_loops else _finishes(encoding)


def _runs_any(encoding: Encoding, instructions: set[Instruction]) -> str:
    return any_of(
        dict.fromkeys(
            encoding.place(operation, thread, None, "")[1]
            for thread in encoding.threads
            for operation in thread.operations
            if operation.instruction in instructions and not isinstance(operation, ops.SkippedCopy)
        )
    )


def _failing_tests(encodings: Sequence[Encoding], solver: Solver) -> set[Instruction]:
    """The tests before a trap that some execution fails, and that none survives."""
    failed, survived = set[Instruction](), set[Instruction]()
    for encoding in encodings:
        tests = ((t, o) for t in encoding.threads for o in t.operations if isinstance(o, ops.Assertion))
        for instruction, runs in grouped(tests, lambda run: run[1].instruction).items():
            outcomes = {(encoding.place(o, t, None, "")[1], encoding.term(o.holds)): None for t, o in runs}
            goal = _goal(encoding, instruction)
            if _can(solver, encoding, and_(goal, any_of(and_(reached, holds) for reached, holds in outcomes))):
                survived.add(instruction)
            elif _can(solver, encoding, any_of(and_(reached, not_(holds)) for reached, holds in outcomes)):
                failed.add(instruction)
    return failed - survived
