"""Damaged PTX, specs and metadata are read or refused; nothing else may happen. FUZZ_ROUNDS sets the effort."""

import json
import os
import random
import re
from pathlib import Path

import pytest
from support import SPECS, kernel_text, load

from fenceproof.analyze.map_parameters import map_parameters
from fenceproof.errors import InputError, Undecided
from fenceproof.launch import parse_spec, resolve_launch
from fenceproof.launch.template import Described, spec_template
from fenceproof.ptx import kernel_of, parse

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "600"))
PTX = kernel_text(
    """.shared .align 8 .v2 .b32 tile[2][4]; .reg .v2 .f32 v; .loc 1 3 4
    .loc 1 5 6, function_name $L__info_string0, inlined_at 1 3 4
    { .reg .pred p; W: mbarrier.try_wait.shared::cta.b64 p, [tile+8], %rd1; @!p bra W; }
    T: .branchtargets A, B<1>; brx.idx %r1, T; A: shfl.sync.idx.b32 %r1|%p1, %tid.y, (1 << 2) + 1, 0x1f, -1;
    B0: { .param .b64 a; st.param.v2.b32 [a], {%r1, 2}; @%p1 call (%r2), f, (a); } ld.param.v2.u32 {%r1, _}, [s+8];
    cp.async.bulk.tensor.2d [%r1], [%rd1, {%r1, %r2}], [dynamic]; mov.f32 v.x, 1.5e3; ld.const.u8 %r1, table[1];""",
    params=".param .u64 .ptr .global .align 1 a, .param .u32 n, .param .align 64 .b8 s[256]",
    before=""".const .f32 table[2][2] = {{1.0, 0f3F800000}, {2}}; .extern .shared .b8 dynamic[]; // a comment
    .func (.reg .b32 y) f(.param .b64 x) { ld.param.u8 y, [x]; ret; } .alias g, f; .file 1 "k.cu" /* another */""",
    threads=None,
    directives=".maxntid 32, 1, 1",
)
SPEC = (Path(__file__).parents[1] / "launch/spec_format_1.toml").read_text()
ODDITIES = [
    *"{}[](),;:@!|.-+<>=\"'\\#\0\n_%é٣",
    "/*",
    "//",
    "9" * 5000,
    "0x" + "f" * 5000,
    "-1",
    "0",
    "1e999",
    "nan",
    "[]",
]


def damaged(text, rng):
    tokens = re.findall(r"\w+|\s+|.", text)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = rng.randrange(len(tokens)), rng.randrange(len(tokens))
        choices = (
            "",
            rng.choice(ODDITIES),
            tokens[other],
            tokens[at] + rng.choice(ODDITIES),
            "".join(tokens[other:][:9]),
        )
        tokens[at] = rng.choice(choices)
    return "".join(tokens)


def count_refusals(original, read):
    rng, refused = random.Random(1), 0
    read(original)
    for _ in range(ROUNDS):
        text = damaged(original, rng)
        try:
            read(text)
        except InputError as error:
            assert 1 <= error.line <= text.count("\n") + 1, text
            assert len(error.cause) < 12_000
            refused += 1
        except Undecided:
            refused += 1
    return refused


def test_damaged_ptx():
    def read(text):
        module = parse(text)
        for entry in module.entries:
            parse_spec(spec_template(Described(kernel_of(module, entry), map_parameters), name_kernel=True))

    assert 0 < count_refusals(PTX, read) < ROUNDS


def test_damaged_spec():
    kernel = load(PTX, SPEC)[1]
    assert 0 < count_refusals(SPEC, lambda text: resolve_launch(kernel, parse_spec(text))) < ROUNDS


@pytest.mark.parametrize("odd", [None, "x", -1, 1.5, 1 << 70, [], [[]], {}, [{}] * 3, [None] * 3])
def test_metadata_of_an_unexpected_shape_is_passed_over(odd):
    kernel = load((SPECS / "triton/kernel.ptx").read_text())[1]
    metadata = json.loads((SPECS / "triton/kernel.json").read_text())
    for key in *metadata, "cluster_dims":
        assert resolve_launch(kernel, None, metadata | {key: odd}).block == (128, 1, 1)
    for key in "swizzle", "elem_size", "block_size":
        descriptors = [descriptor | {key: odd} for descriptor in metadata["tensordesc_meta"]]
        assert resolve_launch(kernel, None, metadata | {"tensordesc_meta": descriptors}).tensor_maps == {}
