"""Asks each judge whether a program has an error."""

import time
import traceback
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module

from fenceproof.errors import Undecided
from fenceproof.interpret import confirm
from fenceproof.interpret.explore import explore
from fenceproof.launch import parse_spec, resolve_launch
from fenceproof.ptx import kernel_of, parse
from fenceproof.results import Value, Witness

ENGINES = {"fast": "fenceproof.prove", "exact": "fenceproof.prove.exact"}
JUDGES = ("interleaving", *ENGINES)
STATE_LIMIT = 50_000
ENGINE_SECONDS = 20
TRIPS = (3, 0)  # the key of the parameter


@dataclass(frozen=True)
class Answer:
    error: bool | None  # None: undecided
    detail: str
    seconds: float
    unconfirmed: str = ""  # why the interpreter rejects one of the engine's errors
    crashed: bool = False


def _interleave(program, kernel, launch, model):
    ctas, states = tuple((x, 0, 0) for x in range(program.ctas)), 0
    for trips in range(program.trips[0], program.trips[1] + 1):
        try:
            result = explore(kernel, launch, model, Witness(launch.grid, ctas, (Value(TRIPS, 4, trips),)), STATE_LIMIT)
        except Undecided as reason:
            return None, str(reason)
        if error := result.error:
            return True, f"{error.kind} at {list(error.lines)} with {trips} trips: {error.message}"
        states += result.states
    return False, f"{states} states"


@lru_cache(maxsize=1)
def _load(ptx, spec):
    module = parse(ptx, "random.ptx")
    kernel = kernel_of(module, module.entries[0])
    return module, kernel, resolve_launch(kernel, parse_spec(spec))


def ask(judge, program, model):
    (module, kernel, launch), start = _load(program.ptx, program.spec), time.process_time()
    if judge == "interleaving":
        return Answer(*_interleave(program, kernel, launch, model), time.process_time() - start)
    verify = import_module(ENGINES[judge]).verify_kernel
    try:
        result = verify(module, kernel, launch, model, deadline=time.monotonic() + ENGINE_SECONDS, confirm=False)
    except Exception:  # one crash must not end a long run
        return Answer(None, " ".join(traceback.format_exc(limit=-1).split()), 0.0, crashed=True)
    seconds, errors = time.process_time() - start, [f for f in result.findings if f.severity == "error"]
    if not errors:
        detail = "; ".join([result.verdict, *(reason.cause for reason in result.reasons)])
        return Answer(False if result.verdict == "proved" else None, detail, seconds)
    refusals = [c.detail for finding in errors if not (c := confirm(kernel, launch, model, finding)).confirmed]
    first = errors[0]
    return Answer(
        True, f"{first.kind} at {[s.ptx_line for s in first.sites]}: {first.message}", seconds, "; ".join(refusals)
    )


def faults(answers):
    """What is wrong among the answers of several judges; empty if they agree."""
    found = [f"{judge} is not confirmed" for judge, answer in answers.items() if answer.unconfirmed]
    found += [f"{judge} crashes" for judge, answer in answers.items() if answer.crashed]
    if {True, False} <= {answer.error for answer in answers.values()}:
        found.append("error only for " + ", ".join(judge for judge, answer in answers.items() if answer.error))
    return found


def minimize(program, model, judges):
    """Drops statements for as long as the same faults remain."""

    def symptoms(candidate):
        return faults({judge: ask(judge, candidate, model) for judge in judges})

    wanted = symptoms(program)
    for block in reversed(range(len(program.blocks()))):
        for index in reversed(range(len(program.blocks()[block]))):
            if symptoms(smaller := program.without(block, index)) == wanted:
                program = smaller
    return program
