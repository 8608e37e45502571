from support import kernel_text, load

from fenceproof.ptx import inline, written_name
from fenceproof.ptx.syntax import Register, SourceLocation

TWICE = """
.func (.param .b32 result) twice(.param .b32 x) {
  .reg .b32 %r<3>; .reg .pred %p<2>;
  .loc 1 5 1
  ld.param.u32 %r1, [x]; setp.eq.u32 %p1, %r1, 0; @%p1 bra OUT; add.u32 %r1, %r1, %r1;
  OUT: st.param.b32 [result+0], %r1; ret;
}
.file 1 "k.cu"
"""
CALL = "{ .param .b32 a; st.param.b32 [a+0], %r1; .param .b32 r; call.uni (r), twice, (a); ld.param.b32 %r2, [r+0]; }"


def kernel(body, before):
    return load(kernel_text(body, before=before))[1]


def opcodes(function):
    return [instruction.opcode for instruction in function.instructions]


def passing(store, size, loads):
    before = f".func f(.param .align 4 .b8 x[{size}]) {{ .reg .b16 h; .reg .b32 a, b; .reg .b64 d; {loads} ret; }}"
    return kernel(f"{{ .param .align 4 .b8 p[{size}]; {store} call f, (p); }}", before)


def test_values_pass_through_registers():
    inlined = kernel(CALL, TWICE)
    assert opcodes(inlined) == [
        "mov.b32",
        "mov.b32",
        "setp.eq.u32",
        "bra",
        "add.u32",
        "mov.b32",
        "bra",
        "mov.b32",
        "ret",
    ]
    store, load_, _, _, _, answer, back, fetch, _ = (instruction.operands for instruction in inlined.instructions)
    assert (store[1], fetch[0]) == (Register("%r1"), Register("%r2"))
    assert (store[0], load_[0], answer[0]) == (load_[1], answer[1], fetch[1])
    assert load_[0] != Register("%r1")
    assert inlined.labels[back[0].name] == 7
    assert inlined.variables == ()


def test_each_copy_has_its_own_labels_and_its_call_site():
    inlined = kernel(f".loc 1 20 2\n{CALL}\n.loc 1 21 2\n{CALL}\nEND:", TWICE)
    assert [inlined.labels[i.operands[0].name] for i in inlined.instructions if i.guard] == [5, 13]
    assert inlined.labels["END"] == 16
    sources = [i.source for i in inlined.instructions if i.opcode == "add.u32"]
    assert sources == [SourceLocation("k.cu", 5, 1, (SourceLocation("k.cu", line, 2),)) for line in (20, 21)]


def test_guarded_call_is_jumped_over():
    inlined = kernel("@%p1 call f;", ".func f() { bar.sync 0; ret; }")
    skip = inlined.instructions[0]
    assert (skip.opcode, skip.guard) == ("bra", Register("%p1", negated=True))
    assert inlined.instructions[inlined.labels[skip.operands[0].name]].opcode == "ret"


def test_register_parameters():
    inlined = kernel("call (%r2), f, (%r1);", ".func (.reg .b32 y) f(.reg .b32 x) { not.b32 y, x; }")
    given, negate, taken, _ = (instruction.operands for instruction in inlined.instructions)
    assert (given, taken) == ((negate[1], Register("%r1")), (Register("%r2"), negate[0]))


def test_narrow_load_extends_with_its_sign():
    assert opcodes(passing("st.param.b32 [p], %r1;", 4, "ld.param.s8 h, [x];"))[:2] == ["mov.b32", "cvt.s16.s8"]


def test_vector_is_split():
    inlined = passing("st.param.v2.b32 [p], {%r1, %r2};", 8, "ld.param.b32 b, [x+4];")
    assert inlined.instructions[1].operands == (inlined.instructions[2].operands[1], Register("%r2"))


def test_piecemeal_or_addressed_parameter_goes_to_local_memory():
    halves = passing("st.param.b64 [p], %rd1;", 8, "ld.param.b32 b, [x+4];")
    addressed = passing("st.param.b64 [p], %rd1;", 8, "mov.b64 d, x; ld.param.b32 b, [d];")
    assert opcodes(halves)[:2] == ["st.local.b64", "ld.local.b32"]
    assert opcodes(addressed)[:3] == ["st.local.b64", "mov.b64", "ld.local.b32"]
    assert [v.space for v in halves.variables + addressed.variables] == ["local", "local"]


def test_shared_variable_of_a_function_is_one_for_all_calls():
    inlined = kernel("call f; call f;", ".func f() { .shared .b32 s; .local .b32 l; st.shared.u32 [s], 0; }")
    assert sorted(written_name(variable.name) for variable in inlined.variables) == ["l", "l", "s"]


def test_only_named_module_variables_are_added_and_a_hidden_one_stays_apart():
    before = ".shared .b32 s; .shared .b32 unused; .func f() { st.shared.u32 [s], 0; }"
    inlined = kernel(".shared .b32 s; st.shared.u32 [s], 1; call f;", before)
    names = [instruction.operands[0].base.name for instruction in inlined.instructions[:2]]
    assert names == [variable.name for variable in inlined.variables]
    assert len(set(names)) == 2


def test_recursive_external_and_indirect_calls_remain():
    before = ".extern .func e(.param .b32 x);\n.func f() { call f; }"
    body = "call f; { .param .b32 a; st.param.b32 [a], 1; call e, (a); } P: .callprototype ()_ (); call %rd1, (), P;"
    assert opcodes(kernel(body, before)) == ["call", "st.param.b32", "call", "call", "ret"]


def test_exponential_inlining_stops_at_the_limit(monkeypatch):
    monkeypatch.setattr(inline, "MAX_INSTRUCTIONS", 100)
    chain = ".func f0() { exit; }" + "".join(f".func f{n + 1}() {{ call f{n}; call f{n}; }}" for n in range(40))
    found = opcodes(kernel("call f40;", chain))
    assert "call" in found
    assert len(found) < 200
