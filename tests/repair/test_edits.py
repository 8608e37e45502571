import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import kernel_text, load

from fenceproof.repair.edits import Edit, apply_edits, instead, original_offset, spelling


def test_a_spelling_keeps_the_names_of_a_nested_scope_and_drops_comments():
    body = "{ .reg .pred p; @ ! p cp.async.bulk.tensor.2d.x [%r0], /* a, b */ [%rd0, {%r1, %r2}],\n [%r3]; }"
    module, kernel, _ = load(kernel_text(body))
    spelled = spelling(module, kernel.instructions[0])
    assert str(spelled) == "@!p cp.async.bulk.tensor.2d.x [%r0], [%rd0, {%r1, %r2}], [%r3];"
    assert len(spelled.operands) == 3


def test_replacing_an_instruction_of_several_lines_moves_no_other():
    module, kernel, _ = load(kernel_text("bar.sync\n\n0;\nmembar.gl;"))
    edited = load(apply_edits(module.text, [instead(kernel.instructions[0], "")]))[1]
    assert (edited.instructions[0].opcode, edited.instructions[0].line) == ("membar.gl", kernel.instructions[1].line)


def test_overlapping_edits_are_refused():
    with pytest.raises(ValueError, match="overlap"):
        apply_edits("abcdef", [Edit(0, 3, ""), Edit(2, 4, "")])


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2), st.text("XY", max_size=3)), max_size=4))
def test_offsets_map_back_through_any_edits(shapes):
    text, edits, at = "ab\ncdefg\nhijklmnopq\nrstuvwxyz", [], 0
    for gap, length, new in shapes:
        edits.append(Edit(at + gap, at + gap + length, new))
        at += gap + length
    edited = apply_edits(text, edits)
    assert all(text[original_offset(text, edits, i)] == c for i, c in enumerate(edited) if c.islower())
