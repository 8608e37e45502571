"""Tests of pointers for null, as after `row = base ? base + offset : nullptr`."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from fenceproof.analyze.flow import Node
from fenceproof.isa.effects import Compute
from fenceproof.machine.run import Run
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import first_choice
from fenceproof.terms.term import Term, Value

_EQUALITY = re.compile(r"setp\.(eq|ne)\.[bsu]64")
_STAYS_VALID = "an offset does not turn a pointer into null"


def tests_for_null(run: Run, node: Node, effect: Compute) -> bool:
    if run.tracing or not _EQUALITY.fullmatch(node.instruction.opcode):
        return False
    return run.kernel.origins.may_be_pointer(effect.inputs[0]) and run.kernel.flow.slots.holds[effect.inputs[1]] == 0


def on_base(run: Run, function: Callable[..., Any], pointer: Value, null: Value) -> Any:
    return function(_null_only_if_base_is(run, pointer), null)


def _null_only_if_base_is(run: Run, pointer: Value) -> Value:
    """A term that is 0 just when that one is."""
    inputs = run.inputs
    if choice := first_choice(pointer, lambda step: any(inputs.memory_of(t.scale(step, sign)) for sign in (1, -1))):
        sides = (_null_only_if_base_is(run, side) for side in (choice.chosen, choice.otherwise))
        return t.select(choice.condition, *sides)
    if (memory := inputs.memory_of(pointer)) is None or (offset := t.sub(pointer, memory.start)) == 0:
        return pointer
    if not run.kernel.origins.is_sure_pointer(memory.origin):
        return pointer
    if isinstance(offset, Term):
        # An alignment, or the distance between two pointers, may well be 0.
        subtracts = any(factor < 0 and part.high >> 62 for part, factor in offset.parts)
        if subtracts or not offset.symbols.isdisjoint(inputs.memories):
            return pointer
    run.assume(_STAYS_VALID)
    return t.select(t.equal(memory.start), pointer, 1)
