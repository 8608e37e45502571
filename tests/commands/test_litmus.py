import json
from pathlib import Path

STORE = "PTX t\n{}\nP0@cta 0,gpu 0;\nst.weak x, 1;\nforall (x == %d)"
ENDLESS = "PTX t\n{}\nP0@cta 0,gpu 0;\nL: red.add x, 1;\nld.weak r0, x;\nbne r0, 100, L;\nexists (x == 100)"


def test_a_condition_that_fails_is_no_failure_of_the_command(cli):
    Path("yes.litmus").write_text(STORE % 1)
    Path("no.litmus").write_text(STORE % 2)
    result = cli("litmus", "yes.litmus", "no.litmus", "--format", "json")
    tests = [{"file": "yes.litmus", "holds": True}, {"file": "no.litmus", "holds": False}]
    assert (result.exit_code, json.loads(result.stdout)) == (0, {"schema": 1, "tests": tests})
    assert cli("litmus", "no.litmus").stdout == "no.litmus: `forall` does not hold\n"


def test_an_undecided_test_is_null(cli):
    Path("t.litmus").write_text(ENDLESS)
    result = cli("litmus", "t.litmus", "--format", "json")
    assert (result.exit_code, json.loads(result.stdout)["tests"][0]["holds"]) == (3, None)


def test_a_bad_file_loses_no_other_result(cli):
    Path("good.litmus").write_text(STORE % 1)
    result = cli("litmus", "missing.litmus", "good.litmus", "--format", "json")
    assert result.exit_code == 2 and "missing.litmus" in result.stderr
    assert [test["holds"] for test in json.loads(result.stdout)["tests"]] == [None, True]
