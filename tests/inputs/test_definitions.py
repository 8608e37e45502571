"""Names of parameters from CUDA source."""

import json
from pathlib import Path

import pytest

from fenceproof.inputs.definitions import parameter_names
from fenceproof.inputs.toolkit import find_tool


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("__global__ void __launch_bounds__(64)\nk(const int* const __restrict__ a, int rows = 3) {}", ("a", "rows")),
        ("template <class T> __global__ void k(const __grid_constant__ T, /* , */ float v[4]) {}", ("", "v")),
        ("__global__ void other(int a, int b) {} __global__ void k(int c, int d) {}", ("c", "d")),
        ("__global__ void k(int a, int b) {} __global__ void k(long b, long a) {}", None),
        ("__global__ void k(int a, int b, int c) {}", None),
        ("template <class... A> __global__ void k(int a, A... rest) {}", None),
        ("__global__ void k(\n#if 0\nint a,\n#endif\nMORE) {}", None),
        ("\n\n__global__ void k(int a, int b) {}", None),
    ],
)
def test_only_a_sure_list_gives_names(tmp_path, source, expected):
    (tmp_path / "k.cu").write_text(source)
    ptx = f'.entry k(.param .u64 k_param_0, .param .u32 k_param_1) {{ .loc 1 1 0\n}}\n.file 1 "{tmp_path}/k.cu"'
    assert parameter_names(ptx).get("k") == expected


@pytest.mark.skipif(not find_tool("nvcc"), reason="nvcc is not installed")
def test_spec_and_report_use_them(cli):
    Path("k.cu").write_text("__global__ void fill(int* out, int rows) { out[rows + threadIdx.x] = 0; }")
    Path("k.toml").write_text("launch = { block = 32, grid = 1 }\nparams.out.buffer = 256\nassume = ['rows <= 33']")
    text = cli("verify", "k.cu", "--no-advice").stdout
    assert "leaves the buffer `out`" in text and "with rows = 33" in text
    (kernel,) = json.loads(cli("verify", "k.cu", "--no-advice", "--format=json").stdout)["kernels"]
    assert kernel["findings"][0]["inputs"] == {"1": 33}
