import pytest

from fenceproof.launch.demangle import names_kernel, short_name, variable_label

SCAN = "_ZN3cub17CUB_300001_SM_8006detail4scan16DeviceScanKernelINS2_10policy_hubIiiEEEEvT0_"


@pytest.mark.parametrize(
    ("mangled", "short"),
    [
        ("fold", "fold"),
        ("_Z4foldPKjPji", "fold"),
        ("_ZL4foldv", "fold"),
        ("_Z6reduceIfLi256ELb1ELin1EEvPT_", "reduce<float, 256, true, -1>"),
        ("_ZN12_GLOBAL__N_14foldEv", "fold"),
        ("_ZN7cutlass13device_kernelI4GemmEEvNT_6ParamsE", "cutlass::device_kernel<Gemm>"),
        (SCAN, "cub::DeviceScanKernel<...>"),
        ("k" * 200, "k" * 77 + "..."),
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
