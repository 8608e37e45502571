"""The one place that asks Z3. It owns the context, the seed, the limits and the export of queries."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

_SEED = 0
_A_DAY = 86400.0


class Answer(NamedTuple):
    status: Literal["sat", "unsat", "unknown"]
    values: Mapping[str, int] = MappingProxyType({})  # of the names asked for; a Bool is 0 or 1
    reason: str = ""  # why it is unknown


class Z3Session:
    def __init__(self, deadline: float | None = None, emit_dir: Path | None = None) -> None:
        self.deadline, self.emit_dir = deadline, emit_dir
        self.queries = 0
        self.spared = 0  # questions that were answered without one
        self.steps = 0  # Z3's own count, for all of them
        self.subject: tuple[str, int | None] = "a launch and a schedule", None  # of the queries, and its PTX line
        self.seconds = 0.0
        self._solver: Any = None
        self._parser: Any = None

    @property
    def questions(self) -> int:
        return self.queries + self.spared

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic() if self.deadline else _A_DAY

    def check(self, text: str, names: Sequence[str] = (), effort: int = 0, fresh: bool = False) -> Answer:
        """Decides SMT-LIB declarations and assertions. `fresh` spends a few milliseconds on preprocessing.

        `effort` limits Z3's own count of steps, so that an answer does not depend on the machine's speed.
        """
        import z3  # slow to load, and many kernels need no query

        start, left = time.monotonic(), self.seconds_left
        if left <= 0:
            return Answer("unknown", reason="timeout")
        if self._solver is None:
            self._solver = z3.SimpleSolver(ctx=z3.Context())
            self._parser = z3.ParserContext(self._solver.ctx)
            self._parser.from_string("(push)")  # each query ends the scope of the one before
        solver = z3.Solver(ctx=self._solver.ctx) if fresh else self._solver
        solver.set(timeout=int(left * 1000) + 1, rlimit=effort, random_seed=_SEED)
        if not fresh:
            solver.push()
        try:
            # Z3's Python layer is slower than most of these queries, so the assertions go in without it.
            context = solver.ctx.ref()
            parsed = self._parser.from_string(f"(pop)(push){text}")
            for index in range(len(parsed)):
                z3.Z3_solver_assert(context, solver.solver, z3.Z3_ast_vector_get(context, parsed.vector, index))
            status = solver.check()
            self.steps = solver.statistics().get_key_value("rlimit count")
            if status == z3.sat:
                answer = Answer("sat", _values(solver.model(), names) if names else {})
            else:
                answer = Answer("unsat") if status == z3.unsat else Answer("unknown", reason=solver.reason_unknown())
        finally:
            if not fresh:
                solver.pop()
        self.queries += 1
        self.seconds += time.monotonic() - start
        if self.emit_dir is not None:
            self.emit_dir.mkdir(parents=True, exist_ok=True)
            subject, line = self.subject
            source = f"(set-info :source |{subject}{f', at line {line}' if line else ''}|)"
            script = f"(set-logic ALL)\n(set-info :status {answer.status})\n{source}\n{text}\n(check-sat)\n"
            (self.emit_dir / f"{self.queries:05}.smt2").write_text(script, encoding="utf-8")
        return answer


def _values(model: Any, names: Sequence[str]) -> dict[str, int]:
    """A constant that the model leaves open is 0."""
    import z3

    values, context = dict.fromkeys(names, 0), model.ctx.ref()
    for index in range(z3.Z3_model_get_num_consts(context, model.model)):
        constant = z3.Z3_model_get_const_decl(context, model.model, index)
        if (name := z3.Z3_get_symbol_string(context, z3.Z3_get_decl_name(context, constant))) in values:
            value = z3.Z3_model_get_const_interp(context, model.model, constant)
            if truth := z3.Z3_get_bool_value(context, value):
                values[name] = int(truth == z3.Z3_L_TRUE)
            else:
                values[name] = int(z3.Z3_get_numeral_string(context, value))
    return values
