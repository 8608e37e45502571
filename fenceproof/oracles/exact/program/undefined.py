"""Registers that some path has not written yet.

Such a register is `ite(written, value, blank)`, in just that shape, so that a use under `written` sees the plain value.
"""

from __future__ import annotations

from collections.abc import Mapping

from fenceproof.oracles.exact.program import values as v
from fenceproof.oracles.exact.program.operations import Thread
from fenceproof.oracles.exact.program.values import Term, Value


class Undefined:
    """None stands for a register that no path has written."""

    def __init__(self, widths: Mapping[str, int]) -> None:
        self._widths = widths
        self.blanks: dict[tuple[Thread, str], Term] = {}  # what each holds until its first write

    def read(self, thread: Thread, name: str, held: Value | None, guard: Value) -> Value:
        if held is None:
            return self._blank(thread, name)
        written, value = self._split(thread, name, held)
        return value if written == 1 or v.both(guard, v.negate(written)) == 0 else held

    def select(self, thread: Thread, name: str, test: Value, then: Value | None, otherwise: Value | None) -> Value:
        (first_written, first), (second_written, second) = (self._split(thread, name, x) for x in (then, otherwise))
        bits, written = self._widths[name], v.branch(test, first_written, second_written)
        value = first if second_written == 0 else second if first_written == 0 else v.select(test, first, second, bits)
        return value if written == 1 else v.select(written, value, self._blank(thread, name), bits)

    def _split(self, thread: Thread, name: str, held: Value | None) -> tuple[Value, Value]:
        """When the register has been written, and its value then."""
        if held is None:
            return 0, 0
        if isinstance(held, Term) and held.op == "ite" and held.args[2] is self.blanks.get((thread, name)):
            return held.args[0], held.args[1]
        return 1, held

    def _blank(self, thread: Thread, name: str) -> Value:
        bits = self._widths[name]
        blank = self.blanks.setdefault((thread, name), v.symbol(bits))
        return v.holds(blank) if bits == 1 else blank
