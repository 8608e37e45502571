"""At a given input, a solver finds the values that Python does, and with precise scripts no others."""

import pytest
from expressions import Pool, seeded

from fenceproof.prove.smtlib import BitVectorScript, IntegerScript, width_for
from fenceproof.smt import Z3Session
from fenceproof.terms import algebra as t

SOLVER = Z3Session()
SCRIPTS = {
    "abstract": lambda terms: IntegerScript(precise=False),
    "integers": lambda terms: IntegerScript(precise=True),
    "bit-vectors": lambda terms: BitVectorScript(width_for(terms)),
}


@pytest.mark.parametrize("kind", SCRIPTS)
@seeded(30)
def test_a_script_means_what_its_terms_do(kind, seed):
    pool = Pool(seed, threads=1, points=2).grow(12)
    script = SCRIPTS[kind]([sample.term for sample in pool.samples])
    for i, point in enumerate(pool.points):
        given = [f"(assert (= {script.number(s.term)} {script.constant(value)}))" for s, value in point.items()]
        claims = [f"(= {script.number(s.term)} {script.constant(s.values[i])})" for s in pool.samples]
        claims += [
            f"(= {script.truth(s.term)} {script.truth(s.values[i])})" for s in pool.samples if t.is_truth(s.term)
        ]
        text, claim = "\n".join(script.lines + given), f"(and {' '.join(claims)})"
        if kind == "bit-vectors":
            assert all(script.decode(s.values[i] % (1 << script.width)) == s.values[i] for s in pool.samples)
        assert SOLVER.check(f"{text}\n(assert {claim})").status == "sat"
        if not script.abstracted:
            assert SOLVER.check(f"{text}\n(assert (not {claim}))").status == "unsat"
