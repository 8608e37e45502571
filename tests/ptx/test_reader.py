import re

import pytest
from support import ROOT, SPECS, kernel_text, line_of, shared

from fenceproof.errors import InputError
from fenceproof.ptx import kernel_of, parse, read_module, reader, written_name
from fenceproof.ptx.reader import outline
from fenceproof.ptx.syntax import Address, Immediate, Register, Sink, SourceLocation, Symbol, Vector
from fenceproof.ptx.text import MAX_BYTES, MAX_NESTING

R1, R2, RD, P = Register("%r1"), Register("%r2"), Register("%rd1"), Register("%p1")


def entry(body, **options):
    return parse(kernel_text(body, **options)).entries[0]


@pytest.mark.parametrize(
    ("text", "operand"),
    [
        ("%r1", R1),
        ("!%p1", Register("%p1", negated=True)),
        ("%tid.x", Register("%tid.x")),
        ("_", Sink()),
        ("%r1|%p1", Vector((R1, P))),
        ("_ | %p1", Vector((Sink(), P))),
        ("{ %r1, _ }", Vector((R1, Sink()))),
        ("{%r1,%r2}|%p1", Vector((Vector((R1, R2)), P))),
        ("[ %rd1 + 0 ]", Address(RD)),
        ("[%rd1+-8]", Address(RD, -8)),
        ("[%rd1-8+2]", Address(RD, -6)),
        ("[%r1+2*0x10]", Address(R1, 32)),
        ("[64]", Address(None, 64)),
        ("[tile+4]", Address(Symbol("tile"), 4)),
        ("[%rd1, {%r1, 3}]", Address(RD, 0, (Vector((R1, Immediate(3))),))),
        ("tile+16", Symbol("tile", 16)),
        ("tile[3]", Address(Symbol("tile"), 12)),
        ("-1", Immediate(-1)),
        ("0xFFU", Immediate(255)),
        ("010", Immediate(8)),
        ("0b101", Immediate(5)),
        ("WARP_SZ", Immediate(32)),
        ("0f3F800000", Immediate(0x3F800000, 32)),
        ("-0f3F800000", Immediate(0xBF800000, 32)),
        ("1.5", Immediate(0x3FF8 << 48, 64)),
        ("1 + 2 * 3 << 1", Immediate(14)),
        ("10 - 4 - 3", Immediate(3)),
        ("(1 + 2) * -3", Immediate(-9)),
        ("-7 / 2", Immediate(-3)),
        ("-1 < 0U", Immediate(0)),
        ("(.s64)~0 >> 4", Immediate(-1)),
        ("~0 >> 60", Immediate(15)),
        ("2 > 1 ? 5 : 6", Immediate(5)),
    ],
)
def test_operand(text, operand):
    first = entry(f"op.b32 {text}, %r2;", before=".shared .u32 tile[8];").instructions[0]
    assert first.operands == (operand, R2)


def test_mov_of_an_element_takes_its_address():
    first = entry("mov.u32 %r1, tile[3];", before=".shared .u32 tile[8];").instructions[0]
    assert first.operands == (R1, Symbol("tile", 12))


def test_byte_selectors_become_part_of_the_opcode():
    a, b, _ = entry("vadd.s32.s32.s32 %r1, %r2.b0, %r2.h1; vadd.s32.s32.s32 %r1, %r2.b1, %r2.h1;").instructions
    assert a.operands == b.operands == (R1, R2, R2)
    assert a.opcode != b.opcode


def test_position_and_guard():
    text = kernel_text("mov.u32 %r1, 0;  @!%p1 ld .shared::cta /* ; */ .u32 %r1,\n[%r2];")
    load = parse(text).entries[0].instructions[1]
    assert (load.opcode, load.guard) == ("ld.shared::cta.u32", Register("%p1", negated=True))
    assert (load.line, load.column) == (line_of(text, "@!"), 17)
    assert text[slice(*load.span)] == "@!%p1 ld .shared::cta /* ; */ .u32 %r1,\n[%r2];"


def test_nested_scopes_have_their_own_labels_and_registers():
    spin = "{ .reg .pred p; WAIT: setp.eq.u32 p, %r1, 0; @p bra DONE; bra WAIT; DONE: }"
    kernel = entry(spin + spin)
    tests = [instruction for instruction in kernel.instructions if instruction.opcode.startswith("setp")]
    assert tests[0].operands[0] != tests[1].operands[0]
    assert {written_name(test.operands[0].name) for test in tests} == {"p"}
    assert [kernel.registers[test.operands[0].name] for test in tests] == [1, 1]
    assert [kernel.labels[i.operands[0].name] for i in kernel.instructions if i.opcode == "bra"] == [3, 0, 6, 3]


def test_an_inner_register_hides_an_outer_one_from_its_declaration_on():
    before, inside, after, _ = entry("{ mov.u32 %r1, 0; .reg .b64 %r1; mov.u64 %r1, 0; } mov.u32 %r1, 0;").instructions
    assert before.operands[0] == after.operands[0] != inside.operands[0]


def test_vector_register():
    kernel = entry(".reg .v2 .f32 v; ld.global.v2.f32 v, [%rd1]; mov.f32 %f1, v.g;")
    assert kernel.instructions[0].operands[0].items[1] == kernel.instructions[1].operands[1]


def test_branch_targets():
    kernel = entry("T: .branchtargets A, N<2>; brx.idx %r1, T; A: ret; N0: ret; N1:")
    assert [kernel.labels[label] for label in kernel.branch_targets["T"]] == [1, 2, 3]


def test_inlining_frames_reach_the_outermost_and_line_zero_keeps_the_place():
    body = """
        .loc 1 10 3
        .loc 2 20 4, function_name $L__info_string0, inlined_at 1 10 3
        .loc 2 30 5, function_name $L__info_string1+4, inlined_at 2 20 4
        mov.u32 %r1, 0;
        .loc 1 0 5
        mov.u32 %r1, 1;
        .loc 1 11 3"""
    files = (
        '.file 1 "a//b.cu"\n.file 2 "caf\\303\\251\\\\c.h", 0, 0\n.section .debug_str { $L__info_string0: .b8 0 // }\n}'
    )
    first, second, last = parse(kernel_text(body) + files).entries[0].instructions
    frames = SourceLocation("café\\c.h", 20, 4), SourceLocation("a//b.cu", 10, 3)
    assert first.source == second.source == SourceLocation("café\\c.h", 30, 5, frames)
    assert last.source == SourceLocation("a//b.cu", 11, 3)


@pytest.mark.parametrize(
    ("declaration", "size", "align", "initializer"),
    [
        (".extern .shared .align 16 .b8 x[];", None, 16, None),
        (".shared .v4 .f32 x[2][3];", 96, 16, None),
        (".visible .global .attribute(.managed) .align 4 .s32 x = -2;", 4, 4, b"\xfe\xff\xff\xff"),
        (".const .u16 x[] = {1, 2};", 4, 2, b"\1\0\2\0"),
        (".const .u8 x[2][2] = {{1}, {2, 3}};", 4, 1, b"\1\0\2\3"),
        (".const .f32 x[2] = {1.0};", 8, 4, b"\0\0\x80\x3f\0\0\0\0"),
        (".global .u32 y; .global .u64 x[2] = {generic(y)+4, 0};", 16, 8, None),
        (".global .u8 y = 1, x[2*2];", 4, 1, None),
    ],
)
def test_variable(declaration, size, align, initializer):
    x = parse(kernel_text("", before=declaration)).variables[-1]
    assert (x.name, x.size, x.align, x.initializer) == ("x", size, align, initializer)


def test_parameters_and_directives():
    kernel = entry(
        '.pragma "nounroll";',
        params=".param .u64 .ptr.global.align 1 a, .param .align 64 .b8 b[128]",
        directives='.maxnreg 64 .explicitcluster .reqnctapercluster 2, 1 .pragma "x";',
    )
    assert [(p.size, p.align, p.is_pointer) for p in kernel.params] == [(8, 8, True), (128, 64, False)]
    assert (kernel.reqntid, kernel.reqnctapercluster) == ((32, 1, 1), (2, 1, 1))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("mov.u32 %r64, 0;", "`%r64` is not a declared register"),
        ("{ .reg .b32 t; } mov.u32 t, 0;", "`t` is not a declared"),
        ("{ L: } bra L;", "`L` is not a declared"),
        ("bra %r1;", "takes one label"),
        ("L: L:", "declared twice"),
        ("@%r1 ret;", "not a predicate"),
        ("mov.u32 %r1, %r2", "expected `,` or `;`"),
        ("mov.u32 %r1,, 1;", "operand is missing"),
        ("mov.u32 %r1, 1/0;", "divides by zero"),
        ("ld.u32 %r1, [%rd1;", "cannot read the operand"),
        (".shared .align 3 .b8 x[4];", "power of two"),
        (".shared .b24 x;", "unknown qualifier"),
        (".local .u8 x[1] = {1, 2};", "2 values for 1"),
        ("/* open", "never closed"),
        ("$$$ ???", "expected an instruction"),
        ("{" * MAX_NESTING + "}" * MAX_NESTING, "limit of 32"),
        ("mov.u32 %r1, " + "(" * 400 + "1" + ")" * 400 + ";", "nests too deeply"),
    ],
)
def test_broken_ptx_names_file_line_and_cause(body, cause):
    text = kernel_text(body)
    with pytest.raises(InputError) as caught:
        parse(text, "k.ptx")
    assert str(caught.value).startswith(f"k.ptx:{line_of(text, body)}: ")
    assert cause in caught.value.cause


def test_nesting_up_to_the_limit_is_read():
    depth = MAX_NESTING - 1
    assert len(entry("{" * depth + "exit;" + "}" * depth).instructions) == 2


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "starts with `.version`"),
        (b"int main() {}", "starts with `.version`"),
        (b".version 8.0", "`.target` must follow"),
        (b"\x7fELF\2\1", "cubin"),
        (kernel_text("").encode()[:-3], "the end of the file"),
    ],
)
def test_file_that_is_not_ptx(tmp_path, data, cause):
    (tmp_path / "k.ptx").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_module(tmp_path / "k.ptx")


def test_oversized_file_is_refused(tmp_path):
    with (tmp_path / "k.ptx").open("wb") as stream:
        stream.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        read_module(tmp_path / "k.ptx")


def test_one_entry_is_decoded_without_its_broken_neighbour():
    outline = reader.outline(kernel_text("", before=".entry broken() { bra nowhere; }"), "k.ptx")
    assert outline.entry_names == ["broken", "k"]
    assert [function.name for function in outline.module(only_entry="k").functions] == ["k"]
    with pytest.raises(InputError, match="nowhere"):
        outline.module()


VARIANTS = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "byte-order mark": lambda data: b"\xef\xbb\xbf" + data,
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "spaces for tabs": lambda data: data.replace(b"\t", b"    "),
    "tabs for spaces": lambda data: data.replace(b" ", b"\t"),
    "block comments": lambda data: data.replace(b",", b'/* "; } */,/**/').replace(b"\t", b"/* // */"),
    "bytes in comments": lambda data: data.replace(b"\n", b" // \xff\xfe\0 { /* \xc2\x85 \x0c\n"),
    "trailing nul": lambda data: data.rstrip() + b"\0",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_encoding_and_comments_change_nothing(tmp_path, variant):
    def meaning(path):
        module = read_module(path)
        kernel = kernel_of(module, module.entries[0])
        instructions = [(i.opcode, i.operands, i.guard, i.line, i.source) for i in kernel.instructions]
        return instructions, kernel.labels, kernel.variables, kernel.params

    original = SPECS / "ring/bug.ptx"
    (tmp_path / "k.ptx").write_bytes(VARIANTS[variant](original.read_bytes()))
    assert meaning(tmp_path / "k.ptx") == meaning(original)


def test_production_kernels_lose_no_barrier_or_fence():
    for path in sorted(shared("production").glob("*/kernel.ptx")):
        module = read_module(path)
        code = "\n".join(line.partition("//")[0] for line in module.text.split("\n"))
        opcodes = [instruction.opcode for function in module.functions for instruction in function.instructions]
        for stem in "bar.sync", "fence.proxy", "mbarrier.try_wait", "cp.async":
            assert sum(opcode.count(stem) for opcode in opcodes) == code.count(stem), path


def test_one_entry_of_several_brings_only_the_functions_that_it_reaches():
    others = ".func leaf() { ret; } .func inner() { call leaf; } .func unused() { ret; } .entry other() { ret; }"
    module = outline(kernel_text("call inner;", before=others), "k.ptx").module("k")
    assert [function.name for function in module.functions] == ["leaf", "inner", "k"]


def test_no_pattern_has_a_possessive_group():
    """Python 3.11.2, which Debian 12 ships, matches `(...)*+` wrongly. `(?>(...)*)` means the same."""
    sources = (ROOT / "fenceproof").rglob("*.py")
    assert [path.name for path in sources if re.search(r"(?<!\\)\)[*+?]\+", path.read_text())] == []


def test_a_long_run_of_instructions_keeps_its_labels_and_lines():
    text = kernel_text("".join(f"L{n}: .loc 1 {n + 1} 1\nbra L{n + 1};\n" for n in range(1500)) + "L1500:")
    instructions = parse(f'{text}.file 1 "k.cu"', "k.ptx").entries[0].instructions
    assert [instruction.source.line for instruction in instructions[:-1]] == list(range(1, 1501))
