import pytest

from fenceproof.launch.demangle import names_kernel, short_name, variable_label
from fenceproof.launch.released_names import released_name

SCAN = "_ZN3cub17CUB_300001_SM_8006detail4scan16DeviceScanKernelINS2_10policy_hubIiiEEEEvT_"
RELU = "_Z4gemmILi128EN3ops4ReluEEvPi"


@pytest.mark.parametrize(
    ("mangled", "short"),
    [
        ("fold", "fold"),
        ("_Z4foldPKjPji", "fold"),
        ("_ZL4foldv", "fold"),
        ("_Z6reduceIfLi256ELb1ELin1EEvPT_", "reduce<float, 256, true, -1>"),
        ("_ZN12_GLOBAL__N_14foldEv", "fold"),
        ("_ZN7cutlass13device_kernelI4GemmEEvNT_6ParamsE", "cutlass::device_kernel<Gemm>"),
        (RELU, "gemm<128, ops::Relu>"),
        ("_Z2anILj3EEvPi", "an<3>"),
        ("__nv_static_23__5e4ee1e8_4_s_cu__Z1fPi__Z2stPi", "st"),
        ("_Z99short", "_Z99short"),
    ],
)
def test_short_name(mangled, short):
    assert short_name(mangled) == short


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("_ZZ4foldE4ring", "ring"),
        ("_ZZ4foldILi2EEvPfE4ring_0", "ring"),
        ("_ZZ4foldE6bufE1a#call3", "bufE1a"),
        ("_ZN7cutlass4smemE", "smem"),
        ("global_smem", "global_smem"),
    ],
)
def test_variable_label(name, label):
    assert variable_label(name) == label


def test_patterns():
    for pattern in SCAN, "DeviceScanKernel", "cub::DeviceScanKernel", "scan::DeviceScanKernel", "*Scan*":
        assert names_kernel(pattern, SCAN)
    for pattern in "Scan", "cub", "devicescankernel":
        assert not names_kernel(pattern, SCAN)


def test_names_that_are_cut_stay_apart():
    names = ["k" * 200, "k" * 201, SCAN, SCAN.replace("Iii", "Iif")]
    assert len(set(map(short_name, names))) == 4
    assert max(len(short_name(name)) for name in names) <= 80


@pytest.mark.parametrize("pattern", ["gemm<128*", "gemm<128,ops::Relu>", "gemm<*Relu>", "gemm<128, ops::Relu>(int*)"])
def test_patterns_tell_instantiations_apart(pattern):
    assert names_kernel(pattern, RELU)
    assert not names_kernel(pattern, "_Z4gemmILi64EN3ops4GeluEEvPi")


@pytest.mark.parametrize(
    ("mangled", "released"),
    [
        (RELU, "gemm<...>"),
        (SCAN, "cub::DeviceScanKernel<...>"),
        ("_Z1kIjEvv", "k<unsigned>"),
        ("k" * 99, "k" * 77 + "..."),
    ],
)
def test_names_of_the_first_release_still_fit(mangled, released):
    assert released_name(mangled) == released
    assert names_kernel(released, mangled)
