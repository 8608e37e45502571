"""Asks each judge whether a program has an error. A program is anything with a `ptx` and a `spec`."""

import time
import traceback
from dataclasses import replace
from functools import lru_cache
from importlib import import_module

from differential import interleaving
from differential.answers import Answer, faults, undecided
from differential.programs import BUSY, LONG, UNNAMED, Nest
from fenceproof.launch import parse_spec, resolve_launch
from fenceproof.oracles.interpret import confirm
from fenceproof.ptx import kernel_of, parse

ENGINES = {"fast": "fenceproof.prove", "exact": "fenceproof.oracles.exact"}
JUDGES = ("interpreter", *ENGINES)
ENGINE_SECONDS = 20
CONFIRM_SECONDS = 10


@lru_cache(maxsize=2)
def _load(ptx, spec):
    module = parse(ptx, "random.ptx")
    kernel = kernel_of(module, module.entries[0])
    return module, kernel, resolve_launch(kernel, parse_spec(spec))


def _interpret(program, model):
    def judge(spec):
        return interleaving.judge(*_load(program.ptx, spec)[1:], model, finite=BUSY not in spec)

    answer = judge(program.spec)
    if answer.error is not False or UNNAMED not in program.spec:
        return answer
    # The interpreter sees a race of plain accesses only in a named buffer. In any other, a proof answers only for
    # those that a flag was meant to order.
    answer = judge(program.spec.replace(UNNAMED, ""))
    return replace(answer, assumed_away=bool(answer.error) and not answer.detail.startswith("scope-race"))


def _verify(judge, program, model):
    (module, kernel, launch), start = _load(program.ptx, program.spec), time.process_time()
    verify = import_module(ENGINES[judge]).verify_kernel
    result = verify(module, kernel, launch, model, deadline=time.monotonic() + ENGINE_SECONDS, confirm=False)
    seconds, errors = time.process_time() - start, [f for f in result.findings if f.severity == "error"]
    if not errors:
        detail = "; ".join([result.verdict, *(reason.cause for reason in result.reasons)])
        return Answer(False if result.verdict == "proved" else None, detail, seconds)
    checks = (confirm(kernel, launch, model, finding, time.monotonic() + CONFIRM_SECONDS) for finding in errors)
    refusals = [check.detail for check in checks if not check.confirmed]
    detail = f"{errors[0].kind} at {[s.ptx_line for s in errors[0].sites]}: {errors[0].message}"
    return Answer(True, detail, seconds, "; ".join(refusals))


def ask(judge, program, model):
    start = time.process_time()
    try:
        if judge in ENGINES:
            return _verify(judge, program, model)
        return replace(_interpret(program, model), seconds=time.process_time() - start)
    except Exception:  # one crash must not end a long run
        return Answer(None, " ".join(traceback.format_exc(limit=-1).split()), crashed=True)


def ask_all(program, model, judges=JUDGES):
    """The exact engine has no `wgmma` and no tensor maps, and cannot unroll a long loop."""
    beyond_exact = "wgmma" in program.ptx or "tensor_map" in program.spec or f"max = {LONG}" in program.spec
    return {judge: ask(judge, program, model) for judge in judges if not (judge == "exact" and beyond_exact)}


def minimize(program, model, judges):
    """Drops statements, and nests around statements, for as long as the judges answer alike."""

    def symptoms(candidate):
        answers = ask_all(candidate, model, judges)
        return faults(answers), undecided(answers), [answer.error for answer in answers.values()]

    wanted = symptoms(program)
    for block in reversed(range(len(program.blocks()))):
        for index in reversed(range(len(program.blocks()[block]))):
            for keep_body in (False, True)[: 1 + isinstance(program.blocks()[block][index], Nest)]:
                if symptoms(smaller := program.without(block, index, keep_body)) == wanted:
                    program = smaller
                    break
    return program
