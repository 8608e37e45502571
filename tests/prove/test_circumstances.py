"""What a finding says of its CTA, of memory and of its parameters."""

import re

from kernels import SYNC, cta, lines, thread, verify, when

from fenceproof.report.wording import inputs_phrase

RACE = "st.shared.u32 [%data], %tid_;"


def notes(body, **launch):
    (finding,) = verify("fast", body, **launch).findings
    return "\n".join(finding.notes)


def test_cta_is_shown_unless_it_is_the_first():
    assert "in the CTA at (5, 0, 0), in a grid of [6, 1, 1]" in notes(cta(5, RACE), grid=None)
    assert "CTA 0 at (4, 0, 0), CTA 1 at (5, 0, 0)" in notes(cta(5, RACE), grid=None, cluster=2)
    assert "grid" not in notes(RACE, grid=None)


def test_value_that_a_fault_needs_is_shown():
    load = "ld.global.u32 %x, [%buffer+12];"
    assert "memory holds `buffer[3] = -7`" in notes(lines(load, when("%x", "eq", -7, RACE)))
    assert "memory holds" not in notes(lines(load, "add.u32 %x, %x, %tid_; st.shared.u32 [%data], %x;"))


def test_value_is_followed_through_shared_memory():
    relay = lines(thread(0, "ld.global.u32 %y, [%buffer]; st.shared.u32 [%data+8], %y;"), SYNC)
    assert "`buffer[0] = 9`" in notes(lines(relay, "ld.shared.u32 %x, [%data+8];", when("%x", "eq", 9, RACE)))


def test_of_many_values_those_of_the_two_threads_are_shown():
    body = "ld.global.u32 %x, [%own]; and.b32 %x, %x, 124; add.u32 %x, %x, %data; st.shared.u32 [%x], %tid_;"
    (finding,) = verify("fast", lines(SYNC, body)).findings
    (note,) = (note for note in finding.notes if "memory holds" in note)
    shown = {int(index): int(value) & 124 for index, value in re.findall(r"buffer\[(\d+)] = (\d+)", note)}
    assert shown.keys() == {thread for step in finding.schedule for thread in step.threads}
    assert len(shown) == 2 and len(set(shown.values())) == 1


def test_parameter_is_shown_by_name_and_kept_by_position():
    (finding,) = verify("fast", when("%n", "eq", 2, RACE)).findings
    assert (finding.inputs, inputs_phrase(finding)) == ({"2": 2}, "n = 2")
