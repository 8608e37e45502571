"""Claims that turn on data: how an open one is reported, `[[accept]]` in the spec, and `--checks`."""

import json

import pytest
import support
from kernels import PARAMS, PRELUDE, SYNC, fill, lines, load, outcome, repeat, thread, verify, when
from support import kernel_text

from fenceproof.errors import InputError
from fenceproof.launch import parse_spec
from fenceproof.model import load_model
from fenceproof.prove import verify_kernel

# The index is 0 to 3, but the engine does not compute with floats.
FLOAT = "ld.global.u32 %r1, [%buffer]; and.b32 %r1, %r1, 3; cvt.rn.f32.u32 %f1, %r1;"
INDEX = FLOAT + "mul.f32 %f1, %f1, 0f3F800000; cvt.rzi.u32.f32 %r3, %f1; mad.lo.u32 %r2, %r3, 4, %data;"
STORE = "st.shared.u32 [%r2], 1;"
BODY = lines(thread(0, INDEX, STORE), "bar.sync 0;")
LINE = next(i.line for i in load(BODY)[1].instructions if i.opcode == "st.shared.u32")


def accept(kind="out-of-bounds", at=LINE, reason="small floats are exact"):
    return f"[[accept]]\nkind = {json.dumps(kind)}\nat = {json.dumps(at)}\nreason = {json.dumps(reason)}\n"


def test_an_open_obligation_says_what_is_proved_and_how_to_accept_the_rest():
    result = verify("fast", BODY)
    summary, claim = result.reasons
    assert (result.verdict, result.findings) == ("unknown", ())
    assert summary.cause == "races, barriers, phases and all else are proved, but for 1 obligation"
    assert (claim.cause, claim.ptx_line) == ("open: the index is in bounds", LINE)
    assert outcome(verify("fast", BODY, spec=claim.remedy.partition("\n")[2])) == "proved"


def test_a_mask_closes_it():
    assert outcome(verify("fast", BODY.replace("mad.lo.u32 %r2", "and.b32 %r3, %r3, 3; mad.lo.u32 %r2"))) == "proved"


def test_an_accepted_obligation_is_printed_with_its_reason():
    result = verify("fast", BODY, spec=accept())
    assert outcome(result) == "proved"
    assert f"at {LINE}, the index is in bounds (the spec: small floats are exact)" in result.assumptions


@pytest.mark.parametrize("spec", [accept(kind="misaligned"), accept(at=LINE - 1), accept(at=f"other.cu:{LINE}")])
def test_only_that_kind_at_that_line_is_accepted(spec):
    assert verify("fast", BODY, spec=spec).verdict == "unknown"


@pytest.mark.parametrize("spec", ["", accept()], ids=["open", "accepted"])
def test_an_obligation_hides_no_later_fault(spec):
    assert outcome(verify("fast", lines(BODY, "bar.sync 0; bar.sync 1, 64;"), spec=spec)) == "deadlock"


def test_an_index_that_only_made_up_data_take_out_of_bounds_can_be_accepted():
    index = "ld.global.u32 %r1, [%own]; mad.lo.u32 %r2, %r1, 512, %data; atom.shared.add.u32 %x, [%r2], 1;"
    body = lines(fill(8192, 32), SYNC, repeat("%n", index, SYNC))
    (finding,) = verify("fast", body, n=(0, 1000)).findings
    assert finding.kind == "out-of-bounds"
    assert any("[[accept]]" in note for note in finding.notes)
    spec = accept(at=finding.sites[0].ptx_line) + accept("uninitialized", finding.sites[0].ptx_line)
    assert outcome(verify("fast", body, n=(0, 1000), spec=spec)) == "proved"


def test_a_race_between_known_bytes_cannot_be_accepted():
    body = when("%tid_", "lt", 2, INDEX, "st.shared.u32 [%data], %tid_;")
    assert outcome(verify("fast", body, spec=accept(kind="data-race"))) == "data-race"


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (accept(kind="deadlock"), 2, "`kind` must be one of"),
        (accept(at="sort.cuh"), 3, "`at` must be a source line"),
        (accept(at=-4), 3, "`at` must be a source line"),
        (accept(reason=" "), 4, "`reason` must say why"),
        (accept() + "line = 3", 5, "line"),
    ],
)
def test_a_bad_entry_names_its_line_and_the_cause(text, line, cause):
    with pytest.raises(InputError) as caught:
        parse_spec(text)
    assert cause in caught.value.cause
    assert caught.value.line == line


@pytest.fixture
def verify_file(cli, tmp_path):
    def run(body, *options):
        text = kernel_text(PRELUDE + body, params=PARAMS)
        (tmp_path / "k.ptx").write_text(text)
        return cli("verify", "k.ptx", "--no-advice", "--format", "json", *options)

    return run


def test_a_check_that_is_left_out_is_printed_as_an_assumption(verify_file):
    body = "ld.shared.u32 %y, [%mine]; st.global.u32 [%own], %y;"
    assert verify_file(body).exit_code == verify_file(body, "--checks", "-misaligned").exit_code == 1
    (kernel,) = json.loads(verify_file(body, "--checks", "-uninitialized").stdout)["kernels"]
    assert kernel["verdict"] == "proved"
    assert "there is no fault of the kind `uninitialized`, which was not checked" in kernel["assumptions"]


@pytest.mark.parametrize("checks", ["-data-race", "uninitialized", "-misaligned,"])
def test_only_the_optional_checks_can_be_left_out(verify_file, checks):
    result = verify_file("", "--checks", checks)
    assert result.exit_code == 2
    assert "is not `all` or one of" in result.stderr


def test_an_index_that_may_reach_an_mbarrier_is_an_obligation():
    def answer(mask, spec=""):
        index = f"ld.global.u32 %r1, [%buffer]; popc.b32 %r1, %r1; and.b32 %r1, %r1, {mask};"
        store = "mad.lo.u32 %r2, %r1, 8, %bars; st.shared.u32 [%r2+8], 1;"
        barrier = f"mbarrier.init.shared.b64 [%bars+{8 * 3}], 1;"
        return verify("fast", thread(0, barrier, index, store), spec=spec, seconds=5)

    assert outcome(answer(1)) == "proved"
    assert outcome(answer(2)) != "proved"


def test_an_obligation_in_a_library_is_named_by_the_line_of_its_caller():
    files = '.file 1 "mine.cu"\n.file 2 "include/cub/block.cuh"'
    inlined = "\n.loc 1 7 1\n.loc 2 90 1, function_name store, inlined_at 1 7 1\n"
    text = kernel_text(PRELUDE + BODY.replace(STORE, inlined + STORE), params=PARAMS, before=files)
    _, claim = verify_kernel(*support.load(text), load_model("default")).reasons
    assert 'at = "mine.cu:7"' in claim.remedy


@pytest.mark.parametrize(("most", "expected"), [(2047, "unknown"), (40, "proved")])
def test_a_parameter_of_few_values_closes_it_case_by_case(most, expected):
    assert verify("fast", BODY.replace(FLOAT, "cvt.rn.f32.u32 %f1, %n;"), n=(0, most), seconds=5).verdict == expected
