import json
from dataclasses import replace
from itertools import pairwise

import pytest
from support import kernel_text, load, shared

from fenceproof.errors import InputError, Undecided
from fenceproof.launch import parse_spec, read_spec, resolve_launch
from fenceproof.launch.types import TensorMap

DYNAMIC = ".extern .shared .align 16 .b8 dynamic[];"
DESCRIPTOR = {"swizzle": 2, "elem_size": 2, "block_size": [128, 32]}
METADATA = {"name": "k", "num_warps": 1, "num_ctas": 2, "shared": 512, "tensordesc_meta": [DESCRIPTOR]}
TRITON = load(kernel_text("mov.u32 %r1, dynamic;", params=".param .u32 n, .param .b8 m[128]", before=DYNAMIC))[1]


def launch(body="", spec="", **options):
    return load(kernel_text(body, **options), spec)[2]


def test_inferred_block_is_printed_and_a_given_one_is_not():
    assert launch(threads=64).assumptions == ("the block is [64, 1, 1], from `.reqntid`",)
    assert launch(threads=None, directives=".maxntid 8, 4").block == (8, 4, 1)
    assert launch(threads=64, spec="launch.block = 64").assumptions == ()


def test_unknown_block_gives_lines_that_work_as_a_spec():
    with pytest.raises(Undecided) as caught:
        launch(threads=None)
    assert launch(threads=None, spec=caught.value.remedy.partition("\n")[2]).block == (128, 1, 1)


def test_maxntid_does_not_give_the_shape_of_a_two_dimensional_block():
    bounded = {"threads": None, "directives": ".maxntid 256"}
    read = "mov.u32 %r0, %tid.x; mov.u32 %r1, %tid.y; mov.u32 %r2, %ntid.x; mov.u32 %r3, %tid.z; mov.u32 %r4, %ntid.y;"
    rank = "mad.lo.u32 %r5, %r3, %r4, %r1; mad.lo.u32 %r6, %r5, %r2, %r0;"
    with pytest.raises(Undecided, match="shape"):
        launch(f"{read} {rank} st.shared.u32 [%r1], 0;", **bounded)
    assert launch(f"{read} {rank} st.shared.u32 [%r6], 0;", **bounded).block == (256, 1, 1)


@pytest.mark.parametrize("spec", ["launch.block = 64", "launch.cluster = 4"])
def test_spec_may_not_contradict_the_ptx(spec):
    with pytest.raises(InputError, match="needs the"):
        launch(spec=spec, directives=".reqnctapercluster 2")


def test_default_cluster_is_printed_only_where_it_matters():
    assert any("cluster" in text for text in launch("mov.u32 %r1, %cluster_ctarank;").assumptions)
    assert not any("cluster" in text for text in launch().assumptions)


def test_shared_layout():
    body = ".shared .b8 _ZZ1kE4flag[3];\n.shared .align 128 .b8 _ZZ1kE4ring[20];\nmov.u32 %r1, dynamic;"
    regions = launch(body, "launch.dynamic_shared = 64", before=DYNAMIC).shared
    assert [(region.label, region.size) for region in regions] == [("flag", 3), ("ring", 20), ("dynamic", 64)]
    assert [region.start & -region.start for region in regions] == [4, 128, 16]  # the least that some order gives
    assert all(after.start - region.start > 16384 for region, after in pairwise(regions))


def test_dynamic_region_of_unknown_size_is_the_largest():
    found = resolve_launch(TRITON, None)
    assert [(region.start, region.size) for region in found.shared] == [(1024, 227 * 1024)]
    assert any("as large as" in text for text in found.assumptions)


def test_triton_metadata_fills_what_the_spec_leaves_open():
    found = resolve_launch(TRITON, None, METADATA)
    assert (found.cluster, found.dynamic_shared) == ((2, 1, 1), 512)
    assert found.tensor_maps == {(1, 0): TensorMap((32, 128), 2, 64)}
    assert sum("Triton" in text for text in found.assumptions) == 3
    spec = parse_spec("launch.dynamic_shared = 0\n[[tensor_map]]\nparam = 1\nbox = [8]\nelement_bytes = 4")
    given = resolve_launch(TRITON, spec, METADATA)
    assert (given.dynamic_shared, given.tensor_maps) == (0, {(1, 0): TensorMap((8,), 4)})


@pytest.mark.parametrize(
    "change",
    [
        {"name": "other"},
        {"tensordesc_meta": [DESCRIPTOR] * 2},
        {"tensordesc_meta": [DESCRIPTOR | {"is_im2col": True}]},
    ],
)
def test_descriptor_that_may_not_fit_is_not_used(change):
    assert resolve_launch(TRITON, None, METADATA | change).tensor_maps == {}


def test_a_padded_descriptor_says_so():
    metadata = METADATA | {"tensordesc_meta": [DESCRIPTOR | {"fp4_padded": True}]}
    assert [given.padded_bits for given in resolve_launch(TRITON, None, metadata).tensor_maps.values()] == [4]


def test_metadata_agrees_with_the_specs_of_production_kernels():
    for path in sorted(shared("production").glob("*/kernel.json")):
        kernel, spec = load(path.with_suffix(".ptx").read_text())[1], read_spec(path.with_name("spec.toml"))
        found = resolve_launch(kernel, None, json.loads(path.read_text()))
        assert (found.block, found.dynamic_shared) == (spec.block, spec.dynamic_shared)
        assert found.tensor_maps == {key: replace(value, shape=None) for key, value in spec.tensor_maps.items()}
