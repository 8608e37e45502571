from pathlib import Path

import pytest
from support import kernel_text, load

from fenceproof.errors import InputError
from fenceproof.launch import find_spec, parse_spec
from fenceproof.launch.types import Buffer, Field, Operation, Param, TensorMap

PARAMS = ".param .u64 a, .param .u32 n, .param .align 64 .b8 s[256], .param .f32 x, .param .b32 y"
PTX = kernel_text("", threads=None, params=PARAMS, directives=".maxntid 32")
MAP = "[[kernel.tensor_map]]\nbox = [8]\nelement_bytes = 2\nparam = "
SAMPLE = Path(__file__).with_name("spec_format_1.toml").read_text()


def launch(spec):
    return load(PTX, spec)[2]


@pytest.mark.parametrize("text", [SAMPLE, "\ufeff" + SAMPLE.replace("\n", "\r\n").replace(" = ", "\t=\t")])
def test_stored_sample_of_format_1(text):
    found = launch(text)
    assert (found.block, found.cluster, found.grid, found.dynamic_shared) == ((16, 2, 1), (2, 1, 1), (8, 1, 1), 4096)
    assert found.params == {
        (0, 0): Param("0", 8, buffer=Buffer(64, 0, {8: 0xFFFFFFFF})),
        (1, 0): Param("1", 4, 0, 64, 8),
        (2, 0): Param("2+0:f32", 4, 0x3F800000, 0x3F800000),
        (2, 4): Param("2+4:s32", 4, 1, 2**31 - 1, is_open=True),
    }
    assert found.tensor_maps == {(2, 128): TensorMap((64, 128), 2, 128, (4096, 4096))}
    assert found.relations == (Operation("<=", (Field((1, 0)), Field((2, 4)))),)


@pytest.mark.parametrize(
    ("entry", "low", "high", "guessed"),
    [
        ("1 = -5", -5, -5, False),
        ("1 = true", 1, 1, False),
        ("1 = { min = -1 }", -1, 2**31 - 1, False),
        ("1 = { max = 0x80000000 }", 0, 2**31, False),
        ("1 = { min = 1 }", 1, 2**31 - 1, True),
        ('"1+0:u32" = { min = 1 }', 1, 2**32 - 1, False),
        ('"1+0:s16" = { max = 1 }', -(2**15), 1, False),
        ("3 = 2", 0x40000000, 0x40000000, False),
        ("3 = { min = 1.0 }", 0x3F800000, 0x7F800000, False),
        ("4 = -1.0", 0xBF800000, 0xBF800000, False),
    ],
)
def test_range_and_whether_its_sign_was_guessed(entry, low, high, guessed):
    found = launch(f"[params]\n{entry}")
    assert [(param.low, param.high) for param in found.params.values()] == [(low, high)]
    assert any("sign" in assumption for assumption in found.assumptions) == guessed


def test_writer_of_a_pointer_of_a_struct_and_of_one_of_its_fields():
    found = launch(
        '[params]\n0 = { buffer = 8, written_by = "earlier-launch" }\n'
        '"2+8:u64" = { written_by = "nobody" }\n2 = { written_by = "another-gpu" }'
    )
    assert found.params == {(0, 0): Param("0", 8, buffer=Buffer(8))}
    writers = [found.written_by[key] for key in ((0, 0), (2, 0), (2, 8), (2, 248))]
    assert writers == ["earlier-launch", "another-gpu", "nobody", "another-gpu"]


def test_a_name_stands_for_its_position():
    spec = """assume = ["{1} <= {2}[4:s32]"]\n[params]\n{0} = {{ buffer = 8 }}\n"{3}+0:u32" = 7
    [[tensor_map]]\nparam = "{3}+128"\nbox = [8]\nelement_bytes = 2"""
    named = launch('names = ["out", "", "maps"]\n' + spec.format("out", "n", "maps", "maps"))
    numbered = launch(spec.format(0, "p1", "p2", 2))
    assert named.names == ("out", "n", "maps", "x", "y")
    assert (named.relations, named.tensor_maps) == (numbered.relations, numbered.tensor_maps)
    assert named.params.keys() == numbered.params.keys() == {(0, 0), (1, 0), (2, 0), (2, 4)}


@pytest.mark.parametrize(("second", "threads"), [("k*", 8), ("other", 4)])
def test_kernel_takes_the_first_table_that_fits_and_else_the_top_level(second, threads):
    tables = [("j", 16), (second, 8), ("*k?", 2)]
    spec = "launch.block = 4\n" + "".join(f"[[kernel]]\nname = '{name}'\nlaunch.block = {n}\n" for name, n in tables)
    assert launch(spec).block == (threads, 1, 1)


def test_relation_declares_its_parameters_and_is_printed():
    found = launch('assume = ["0 < p1 % 4 <= -p4 or not p1 == 2"]')
    remainder = Operation("%", (Field((1, 0)), 4))
    chain = Operation("<", (0, remainder)), Operation("<=", (remainder, Operation("-", (0, Field((4, 0))))))
    negation = Operation("not", (Operation("==", (Field((1, 0)), 2)),))
    assert found.relations == (Operation("or", (Operation("and", chain), negation)),)
    assert set(found.params) == {(1, 0), (4, 0)}
    assert "0 < p1 % 4 <= -p4 or not p1 == 2, from the spec" in found.assumptions


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("format = 2", "later release"),
        ("kernel = ", "not valid TOML"),
        ("[lanch]", "did you mean `launch`?"),
        ("block = [32]", "it belongs under `[launch]`"),
        ("[launch]\n# blok = 1\nblok = [32]", "did you mean `block`?"),
        ("[launch]\nblock = [0]", "integers from 1"),
        ("[launch]\nblock = [64, 32]", "at most 1024 threads"),
        ("[launch]\nblock = [64]", "at most 32 threads"),
        ("[launch]\ncluster = [2]\ngrid = [3]", "not a multiple of the cluster"),
        ("[params]\n-1 = 1", "does not name a parameter"),
        ("[params]\nblock = [32]", "it belongs under `[launch]`"),
        ("[params]\ndynamic_shared = 32", "belongs under `[launch]`"),
        ("[params]\nn = 1\nrows = 1", "the names are a, n, s, x, y"),
        ("[params]\nn = 1\n1 = 1", "same bytes"),
        ("names = ['out', 'rows']\n[params]\nrow = 1", "did you mean `rows`?"),
        ("names = ['n']\n[params]\nn = 1", "several parameters"),
        ("names = ['a b']", "must list the parameters"),
        ("names = ['', '', '', '', '', 'sixth']", "has 5 parameters"),
        ("[kernel]", "as a table `[[kernel]]`"),
        ("[[kernel]]\nname = 'k'\n[[kernel]]", "needs a `name`"),
        ("[[kernel]]\nname = 'k'\n[[kernel]]\nname = 'k'", "two tables"),
        ("[[kernel]]\nname = 'k'\nblock = 32", "under `[kernel.launch]`"),
        ("[[kernel]]\nname = 'j'\nparams.5 = 1\n[[kernel]]\nname = 'k'\n[kernel.params]\n5 = 1", "no parameter 5"),
        (f"[[kernel]]\nname = 'j'\n{MAP}2\n{MAP}1\n[[kernel]]\nname = 'k'\n{MAP}'s'\n{MAP}'n'", "neither"),
        ("[params]\n1 = 1\n5 = 1", "no parameter 5"),
        ("[params]\n0 = { buffer = 4 }\n1 = { mx = 1 }", "did you mean `max`?"),
        ("[params]\n1 = 'x'", "must be a number"),
        ("[params]\n1 = 1.5", "is an integer"),
        ("[params]\n1 = 0x100000000", "holds values from"),
        ("[params]\n1 = { min = 5, max = 4 }", "no launch satisfies"),
        ("[params]\n1 = { min = 1, max = 7, multiple_of = 8 }", "no launch satisfies"),
        ("[params]\n1 = { buffer = 4 }", "a pointer has 8 bytes"),
        ("[params]\n0 = { fill = 0 }", "need `buffer`"),
        ("[params]\n0 = { buffer = 8, min = 0 }", "no `min`"),
        ("[params]\n0 = { buffer = 8, words = { 8 = 1 } }", "inside the buffer"),
        ("[params]\n0 = { written_by = 'host' }", "one of: earlier-launch, another-gpu, nobody"),
        ("[params]\n0 = { written_by = 'nobody', min = 0 }", "takes no `min`"),
        ("[params]\n1 = { written_by = 'nobody' }", "a pointer has 8 bytes"),
        ("[params]\n9 = { written_by = 'nobody' }", "no parameter 9"),
        ("[params]\n2 = 0", "name a field"),
        ('[params]\n"2+4" = 0', "one of the types"),
        ('[params]\n"2+254:u32" = 0', "lies outside"),
        ('[params]\n"2+0:u64" = 0\n"2+4:u32" = 0', "overlap"),
        ('[params]\n1 = 0\n"1+0:u32" = 0', "same bytes"),
        ("[params]\n3 = { min = -1.0, max = 1.0 }", "0 <= min <= max"),
        ("[[tensor_map]]\nparam = 2\nbox = [8]\nelement_bytes = 2\n[[tensor_map]]", "needs `param`"),
        ("[[tensor_map]]\nparam = 2\nbox = [8]\nelement_bytes = 2\nswizzle = 3", "one of 0, 32, 64, 128"),
        ("[[tensor_map]]\nparam = 2\nbox = [8]\nelement_bytes = 2\nshape = [8, 8]", "2 dimensions"),
        ("[[tensor_map]]\nbox = [8]\nelement_bytes = 2\nparam = 1", "neither a tensor map nor a pointer"),
        ("assume = 'p1 > 0'", "list of strings"),
        ("assume = ['p1 > 0 && p1 < 4']", "cannot read"),
        ("assume = ['p1 + 1']", "not a comparison"),
        ("assume = ['m > 0']", "not a parameter"),
        ("assume = ['p1 // p4 > 0']", "positive number"),
        ("assume = ['__import__(1) > 0']", "cannot use"),
        ("shared.tile = { offset = 0 }", "needs `offset` and `bytes`"),
        ("shared.'a b' = { offset = 0, bytes = 4 }", "not a name"),
        ("assume = ['a[i] != 0']", "say bounds"),
        ("assume = ['a[i] < a[i + 1]']", "say bounds"),
        ("assume = ['a[i] >= a[i + 1]']", "say bounds"),
        ("assume = ['a[i] + 1 < 4']", "say bounds"),
        ("assume = ['0 <= n <= a[i]']", "say bounds"),
        ("assume = ['a[i] <= n <= a[i + 1]']", "say bounds"),
        ("assume = ['a[i:f32] < 4']", "an element's type"),
        ("assume = ['a[i] < grid.x']", "not the grid"),
        ("assume = ['n[i] < 4']", "no pointer"),
        ("assume = ['a[i] < 4', 'a[i:u8] > 0']", "two types"),
        ("params.0 = { buffer = 4, fill = 0 }\nassume = ['a[i] < 4']", "already gives contents"),
        ("assume = ['p3 > 0']", "relates integers"),
        ("assume = ['p2[8] > 0']", "name a field"),
    ],
)
def test_bad_spec_names_its_last_line_and_the_cause(text, cause):
    with pytest.raises(InputError) as caught:
        launch("# a spec\n" + text)
    assert cause in caught.value.cause
    assert caught.value.line == text.count("\n") + 2


def test_deep_toml_is_refused():
    with pytest.raises(InputError, match="2: brackets nest deeper than the limit of 32"):
        parse_spec("\nx = " + "[" * 5000 + "]" * 5000)
    with pytest.raises(InputError, match="limit of 200 dots"):
        parse_spec("a." * 30_000 + "b = 1")


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_brackets_in_text_do_not_nest(quote):
    assert parse_spec(f"kernel = {quote}{'[' * 40}{quote}  # {'{' * 40}").kernel == "[" * 40


def test_own_spec_comes_before_that_of_the_folder(tmp_path):
    assert find_spec(tmp_path / "k.ptx") is None
    for name in "spec.toml", "k.toml":
        (tmp_path / name).touch()
        assert find_spec(tmp_path / "k.ptx") == tmp_path / name
