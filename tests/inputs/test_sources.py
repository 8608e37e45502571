import shutil
import subprocess

import pytest
from support import SPECS, kernel_text, needs_nvcc

from fenceproof.errors import InputError
from fenceproof.inputs import Source, collect, targets_of, toolkit
from fenceproof.inputs.source import Reading, ToolTimeout
from fenceproof.inputs.sources import read_input
from fenceproof.launch import parse_spec

CUDA = """template <int N> __global__ void fill(int* p) { p[threadIdx.x] = N; }
template __global__ void fill<VALUE>(int*);
"""
TWO = kernel_text("", before=".entry _Z4gemmILi64EEvv() .maxntid 64 { ret; }")


@pytest.fixture
def cuda(tmp_path):
    path = tmp_path / "my kernel.cu"
    path.write_text(CUDA)
    return path


def built(cuda, name, *flags):
    subprocess.run(["nvcc", "-DVALUE=7", *flags, cuda, "-o", cuda.with_name(name)], check=True)
    return cuda.with_name(name)


def test_folder_gives_each_kernel_with_its_metadata_and_keeps_going(tmp_path):
    shutil.copytree(SPECS / "triton", tmp_path / "A1B2")
    shutil.copytree(SPECS / "triton", tmp_path / ".hidden")
    (tmp_path / "library.ptx").write_text(".version 8.0\n.target sm_80\n")
    (tmp_path / "binary.ptx").write_bytes(b"\x7fELF")
    reading = Reading()
    source, library = read_input(tmp_path, reading)
    assert (source.file, source.metadata["name"]) == (str(tmp_path / "A1B2/kernel.ptx"), "matmul")
    assert (source.optional, library.optional) == (False, True)
    assert [failure.file for failure in reading.failures] == [str(tmp_path / "binary.ptx")]


@pytest.mark.parametrize(("name", "cause"), [("", "holds no `.ptx`"), ("gone.ptx", "No such file"), ("k.py", "Python")])
def test_input_with_no_ptx(tmp_path, name, cause):
    (tmp_path / "k.py").touch()
    with pytest.raises(InputError, match=cause):
        collect(tmp_path / name)


def test_patterns_win_over_the_spec_which_then_stays_with_its_own_kernel():
    source = Source("k.ptx", TWO, parse_spec('kernel = "k"\nlaunch.grid = 4'))
    (own,), (other,) = targets_of(source), targets_of(source, ["gemm<6*"])
    assert (own.entry.name, own.launch.grid) == ("k", (4, 1, 1))
    assert (other.entry.name, other.launch.grid) == ("_Z4gemmILi64EEvv", None)
    assert "describes another kernel" in other.launch.assumptions[0]


def test_wrong_kernel_name_lists_the_right_ones():
    with pytest.raises(InputError, match=r"s\.toml:2: .*no kernel fits `gem`; found `gemm<64>`, `k`"):
        targets_of(Source("k.ptx", TWO, parse_spec('\nkernel = "gem"', "s.toml")))


@needs_nvcc
def test_cuda_source_is_built_with_line_info_and_flags(cuda):
    (default,) = collect(cuda, nvcc_flags=["-DVALUE=7"])
    (ampere,) = collect(cuda, nvcc_flags=["-DVALUE=7", "-arch=sm_80"])
    assert all(part in default.text for part in ("fillILi7E", ".loc", ".target sm_90a"))
    assert "sm_90a" in default.assumptions[0]
    assert ".target sm_80" in ampere.text
    assert ampere.assumptions == ("the source is built for sm_80",)


@needs_nvcc
def test_failure_of_nvcc_is_passed_on(cuda):
    with pytest.raises(InputError, match=r"(?s)nvcc failed.*VALUE"):
        collect(cuda)
    with pytest.raises(ToolTimeout):
        collect(cuda, timeout=0.001)
    with pytest.raises(InputError, match="cannot safely take"):
        collect(cuda.rename(cuda.with_name("$HOME.cu")))


def test_missing_tool_is_named(cuda, monkeypatch):
    monkeypatch.setattr(toolkit, "find_tool", lambda _: None)
    with pytest.raises(InputError, match="needs `nvcc`"):
        collect(cuda)
    cuda.with_name("lib.so").write_bytes(b"\x7fELF" + bytes(60))
    with pytest.raises(InputError, match="needs `cuobjdump`"):
        collect(cuda.with_name("lib.so"))


@needs_nvcc
def test_cubin_is_refused(cuda):
    with pytest.raises(InputError, match="this is a cubin"):
        collect(built(cuda, "k.cubin", "-cubin"))


@needs_nvcc
@pytest.mark.skipif(not toolkit.find_tool("cuobjdump"), reason="cuobjdump is not installed")
def test_ptx_is_taken_out_of_binaries(cuda):
    both = [f"-gencode=arch=compute_{arch},code=compute_{arch}" for arch in (80, 90)]
    sources = collect(built(cuda, "k.o", "-c", *both), parse_spec("launch.block = 32"))
    assert [targets_of(source)[0].module.target for source in sources] == ["sm_80", "sm_90"]
    assert len({source.file for source in sources}) == 2
    with pytest.raises(InputError, match="holds no PTX"):
        collect(built(cuda, "k.fatbin", "-fatbin", "-gencode=arch=compute_90,code=sm_90"))


@needs_nvcc
def test_the_environment_and_several_targets_choose_the_architectures(cuda, monkeypatch):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-gencode arch=compute_80,code=sm_80")
    cuda.write_text(CUDA + "void unused() { int never; }")
    sources = collect(cuda, nvcc_flags=["-DVALUE=7", "--generate-code=arch=compute_90a,code=[compute_90a,sm_90a]"])
    assert [source.file for source in sources] == [f"{cuda}(sm_90a)", f"{cuda}(sm_80)"]
    assert all(f".target {arch}" in source.text for source, arch in zip(sources, ["sm_90a", "sm_80"], strict=True))
    assert "never" in sources[0].notices[0]


@needs_nvcc
@pytest.mark.skipif(not (toolkit.find_tool("cuobjdump") and shutil.which("ar")), reason="cuobjdump or ar is missing")
def test_a_library_loses_no_kernel(cli, tmp_path):
    members = {"a": ["-lineinfo"], "b": ["-lineinfo", "-rdc=true"], "c": ["-gencode=arch=compute_80,code=sm_80"]}
    for name, flags in members.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "kernel.cu").write_text(f"__global__ void k{name}() {{}}")
        subprocess.run(["nvcc", *flags, "-c", f"{name}/kernel.cu", "-o", f"{name}.o"], check=True)
    subprocess.run(["ar", "rc", "lib.a", "a.o", "b.o", "c.o"], check=True)
    result = cli("verify", "lib.a", "--block", "32")
    assert result.exit_code == 2
    assert all(part in result.stdout for part in ("ka: proved", "kb: proved", "no PTX are left out: c.o"))
    assert "no PTX for `kc`" in result.stderr
    (tmp_path / "lib.toml").write_text('kernel = "kb"\nlaunch.block = 32')
    chosen = cli("verify", "lib.a")
    assert (chosen.exit_code, "2 of 3 kernels not verified" in chosen.stdout) == (0, True)
