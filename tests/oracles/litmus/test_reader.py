import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fenceproof.errors import InputError
from fenceproof.model import load_model
from fenceproof.oracles.litmus import decide, parse_test, read_test
from fenceproof.oracles.litmus.syntax import Name

TEST = """PTX message
"a comment, with { braces }
 over two lines; exists"
{
x = 0; y @ generic aliases x; t @ texture aliases y;
P1:r0 = 0;
}
 P0@cta 0,gpu 0      | P1@cta 1, gpu 0       ;
 st.weak x, 1        | L: ld.acquire.gpu r0, f ;
 st.release.gpu f, 1 | beq r0, 0, L          ;
                     | ld.weak r1, x         ;
~exists
(P1:r0 == 1 /\\ 1:r1 != 1)
"""


def test_aliases_resolve_to_a_location_and_a_virtual_address():
    test = parse_test(TEST)
    assert [test.resolve(name) for name in "xyt"] == [Name("x", "x"), Name("x", "y"), Name("x", "y")]
    assert test.quantifier == "~exists"


def test_encoding_and_line_ends_change_nothing(tmp_path):
    data = b"\xef\xbb\xbf" + TEST.replace("\n", "\r\n").replace("  ", "\t").encode().replace(b"comment", b"\xff")
    (tmp_path / "t.litmus").write_bytes(data)
    assert read_test(tmp_path / "t.litmus") == parse_test(TEST)


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("PTX message", "X86 message", 1, "starts with `PTX`"),
        ('exists"', "exists", 2, "closing quote"),
        ("x = 0;", "x := 0;", 5, "expected `x = 0`"),
        ("x = 0;", "x @ generic aliases y;", 5, "cycle"),
        ("P1:r0 = 0", "P7:r0 = 0", 6, "no thread P7"),
        ("P1@cta 1, gpu 0", "P1", 8, "expected a heading"),
        ("P1@", "P0@", 8, "two threads"),
        ("st.weak x, 1        |", "st.weak x, 1", 9, "1 cells for 2 threads"),
        ("st.weak x, 1", "store x, 1", 9, "unknown instruction `store`"),
        ("st.weak x, 1", "st.weak x", 9, "takes 2 operands"),
        ("st.weak x, 1", "st.weak 1, x", 9, "needs a location"),
        ("st.release.gpu", "st.release", 10, "needs a scope"),
        ("st.release.gpu", "st.acquire.gpu", 10, "cannot be `.acquire`"),
        ("0, L ", "0, M ", 10, "no label `M`"),
        ("~exists\n", "\n", 13, "expected a condition"),
        ("!= 1)", "!= 1", 13, "in the condition"),
        ("1:r1", "r1", 12, "`r1` is no location"),
        ("(P1:r0 == 1", "(" * 99 + "P1:r0 == 1", 13, "nest at most"),
    ],
)
def test_an_error_names_its_line_and_cause(old, new, line, cause):
    with pytest.raises(InputError) as error:
        parse_test(TEST.replace(old, new), "t.litmus")
    assert (error.value.file, error.value.line) == ("t.litmus", line)
    assert cause in error.value.cause


def test_a_large_file_is_refused(tmp_path):
    (tmp_path / "t.litmus").write_text(TEST + " " * 70_000)
    with pytest.raises(InputError, match="limit of 64 KiB"):
        read_test(tmp_path / "t.litmus")


@settings(max_examples=300)
@given(st.integers(0, len(TEST)), st.integers(0, 12), st.text('{};|:,()~"/\\=@-0 1xr.\n²', max_size=4))
def test_damage_gives_an_answer_or_an_input_error(start, length, text):
    with contextlib.suppress(InputError):
        decision = decide(parse_test(TEST[:start] + text + TEST[start + length :]), load_model())
        assert decision.holds is not None or decision.reason
