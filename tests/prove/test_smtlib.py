"""A second solver must give each exported query the answer that it records."""

import re

import pytest
from kernels import ENGINES, SYNC, arrive, cta, lines, repeat, set_up, spin, thread, verify, wait, when

cvc5 = pytest.importorskip("cvc5", reason="cvc5 is not installed")

STRIDED = "mul.lo.u32 %r1, %n, %tid_; mad.lo.u32 %r1, %r1, 4, %data; st.shared.u32 [%r1], %tid_;"
KERNELS = [
    (STRIDED, {"threads": 2, "n": (1, 2047)}),
    (STRIDED, {"threads": 2, "n": (0, 2047)}),
    (lines(set_up(2), repeat("%n", arrive(0), "and.b32 %j, %i, 1;", wait(0, "%j"))), {"threads": 2, "n": (0, 1000)}),
    (
        lines("mul.lo.u32 %y, %n, %n;", when("%y", "eq", 49, thread(0, SYNC, "ret;")), SYNC),
        {"threads": 2, "n": (0, 1000)},
    ),
    (
        lines(
            cta(0, "st.global.u32 [%buffer], 1; st.release.gpu.global.u32 [%flags], 1;"),
            cta(1, spin("ld.acquire.gpu.global.u32 %x, [%flags];"), "st.global.u32 [%buffer], 2;"),
        ),
        {"threads": 1, "grid": 2},
    ),
]


def recheck(text):
    """What cvc5 answers. It is not shown Z3's answer."""
    solver = cvc5.Solver(cvc5.TermManager())
    solver.setOption("tlimit-per", "20000")
    parser = cvc5.InputParser(solver)
    parser.setStringInput(cvc5.InputLanguage.SMT_LIB_2_6, re.sub(r"\(set-info :status \w+\)", "", text), "query")
    output = ""
    while not (command := parser.nextCommand()).isNull():
        output += command.invoke(solver, parser.getSymbolManager())
    return output.strip()


def recheck_all(folder):
    texts = [path.read_text() for path in sorted(folder.rglob("*.smt2"))]
    recorded = [re.search(r"\(set-info :status (\w+)\)", text)[1] for text in texts]
    assert [recheck(text) for text in texts] == recorded
    return set(recorded)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_queries_of_an_engine(engine, tmp_path):
    for index, (body, launch) in enumerate(KERNELS):
        verify(engine, body, emit_smt=tmp_path / str(index), **launch)
    assert recheck_all(tmp_path) == {"sat", "unsat"}


def test_the_queries_of_litmus_tests(cli, tmp_path):
    table = "P0@cta 0,gpu 0 | P1@cta 1,gpu 0; st.weak x, 1 | st.weak y, 1; F | F; ld.weak r0, y | ld.weak r0, x;"
    for name in ("sc", "acq_rel"):
        text = f"PTX sb\n{{}}\n{table}\nexists (0:r0 == 0 /\\ 1:r0 == 0)".replace("F", f"fence.{name}.gpu")
        (tmp_path / f"{name}.litmus").write_text(text)
    assert cli("litmus", "sc.litmus", "acq_rel.litmus", "--emit-smt", "queries").exit_code == 0
    assert recheck_all(tmp_path / "queries") == {"sat", "unsat"}


def test_a_query_names_its_claim_and_its_line(tmp_path):
    body = "mul.lo.u32 %r1, %n, %n; mad.lo.u32 %r1, %r1, 4, %data;\nst.shared.u32 [%r1], 0;"
    (finding,) = verify("fast", thread(0, body), emit_smt=tmp_path, n=(0, 46)).findings
    sources = {file.read_text().splitlines()[2] for file in tmp_path.iterdir()}
    assert f"(set-info :source |the index is in bounds, at line {finding.sites[0].ptx_line}|)" in sources
