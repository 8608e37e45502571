import struct

import numpy as np
import pytest
from replay_examples import example, ptx

from fenceproof.replay.errors import CannotRun
from fenceproof.replay.launches import job_of
from fenceproof.replay.program import programs
from fenceproof.results import Loaded, Value

BASE = 1 << 40
MAP = "[[tensor_map]]\nparam = '0'\nbox = [32, 8]\nelement_bytes = 4\nswizzle = 0\nshape = [32, 16]"


def encode(tensor, address):
    return address.to_bytes(8, "little") * 16


def arena_of(params, body="", spec="", **witness):
    return job_of(programs(example(ptx(body, params=params), "deadlock", spec=spec, **witness))[0]).arena


def test_known_bytes_lie_on_top_of_random_ones():
    spec = "[params]\n0 = { buffer = 64, fill = 7, words = { 8 = 1 } }\n1 = { buffer = 4096 }"
    arena = arena_of(".param .u64 a, .param .u64 b", spec=spec, memory=(Loaded((1, 0), 4, 2, 0xBEEF),))
    first, second = (int.from_bytes(blob, "little") - BASE for blob in arena.parameters(BASE, encode))
    memory = arena.contents(BASE, encode, 0)
    assert bytes(memory[first : first + 13]) == bytes([7] * 8 + [1, 0, 0, 0, 7])
    assert second % 256 == 0 and bytes(memory[second + 4 : second + 6]) == b"\xef\xbe"
    assert (memory[second:] != arena.contents(BASE, encode, 1)[second:]).mean() > 0.9
    assert not arena.contents(BASE, encode, None)[second + 6 :].any()


@pytest.mark.parametrize("float_type", [np.float16, np.float32])
def test_random_bytes_are_moderate_floats(float_type):
    values = arena_of(".param .u64 a", spec="[params]\n0 = { buffer = 65536 }").contents(BASE, encode, 0)
    assert np.abs(values.view(float_type)).max() < 2


def test_the_witness_wins_over_the_specs_range_and_fields_land_in_their_struct():
    spec = '[params]\n"0+4:s32" = { min = -9, max = -2 }\n"0+8:u32" = { min = 3, multiple_of = 4 }\n1 = { min = 1 }'
    arena = arena_of(".param .align 4 .b8 s[12], .param .u32 n", spec=spec, values=(Value((1, 0), 4, 77),))
    assert arena.parameters(BASE, encode) == [struct.pack("<iiI", 0, -2, 4), struct.pack("<I", 77)]


def test_a_tensor_map_is_passed_by_value_or_lies_in_global_memory():
    by_value = arena_of(".param .align 64 .b8 map[128]", spec=MAP)
    assert by_value.parameters(BASE, encode) == [encode(None, BASE)] and by_value.regions[0].size == 32 * 16 * 4
    by_pointer = arena_of(".param .u64 map", spec=MAP)
    home = int.from_bytes(by_pointer.parameters(BASE, encode)[0], "little") - BASE
    assert bytes(by_pointer.contents(BASE, encode, 0)[home : home + 128]) == encode(None, BASE)


def test_a_pointer_that_nobody_names_gets_a_buffer_and_a_number_does_not():
    body = "ld.param.u64 %rd0, [a]; cvta.to.global.u64 %rd1, %rd0; ld.param.u64 %rd2, [n];"
    assert list(arena_of(".param .u64 a, .param .u64 n", body).pointers) == [(0, 0)]


@pytest.mark.parametrize(
    ("use", "inputs", "value"), [("", {}, 1.0), ("setp.eq.f32 %p0, %f0, %f3;", {}, 0.0), ("", {"0+12:f32": 0}, 0.0)]
)
def test_a_free_factor_is_one_unless_its_value_matters(use, inputs, value):
    body = f"mov.b64 %rd0, s; add.s64 %rd1, %rd0, 8; ld.param.f32 %f0, [%rd1+4]; mul.f32 %f1, %f0, %f2; {use}"
    (blob,) = arena_of(".param .align 4 .b8 s[16]", body, inputs=inputs).parameters(BASE, encode)
    assert struct.unpack("<4f", blob) == (0, 0, 0, value)


def test_buffers_past_the_limit_are_refused():
    with pytest.raises(CannotRun, match="the limit is"):
        arena_of(".param .u64 a", spec=f"[params]\n0 = {{ buffer = {3 << 30} }}")


@pytest.mark.parametrize(
    ("use", "fill"),
    [
        ("mul.wide.u32 %rd2, %r0, 4; add.u64 %rd3, %rd1, %rd2; ld.global.u32 %r1, [%rd3];", 0),
        ("add.u32 %r1, %r0, 1; setp.lt.u32 %p0, %r1, 9;", 0),
        ("add.u32 %r1, %r0, 1; st.global.u32 [%rd1], %r1;", None),
    ],
)
def test_a_buffer_of_indices_or_counts_holds_the_witnesss_zeros(use, fill):
    body = f"ld.param.u64 %rd0, [a]; ld.param.u64 %rd1, [b]; ld.global.u32 %r0, [%rd0]; {use}"
    arena = arena_of(".param .u64 a, .param .u64 b", body, pointers=((0, 0), (1, 0)))
    assert [region.fill for region in arena.regions] == [fill, None]
