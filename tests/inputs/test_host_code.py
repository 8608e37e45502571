"""Launches are read from CUDA source, from flags and from a project's `compile_commands.json`."""

import json
from pathlib import Path

import pytest
from support import kernel_text, needs_nvcc

from fenceproof.errors import InputError
from fenceproof.inputs import Source, collect
from fenceproof.inputs.source import Shape
from fenceproof.launch import parse_spec
from fenceproof.launch.demangle import short_name
from fenceproof.run import Batch, Options, Request

PROGRAM = """\
#define TILE 8
#define KERNEL(name) __global__ void name(int* p, int n) { p[threadIdx.x] = n; }
KERNEL(plain) KERNEL(wrapped) KERNEL(chosen) KERNEL(varying) KERNEL(clustered) KERNEL(never)
template <int N> static KERNEL(sized)
template <int N> void launch(int* p) { sized<N><<<1, N / 2, N * sizeof(int)>>>(p, N); }
void wrap(int* p, int threads) { wrapped<<<1, threads>>>(p, 0); }
int count();
int main(int argc, char**) {
  int* p = nullptr;
  dim3 block(TILE, TILE);
  plain<<<dim3(4, 2), block>>>(p, argc > 1 ? count() : 1);
  launch<64>(p), launch<128>(p);
  wrap(p, 96);
  chosen<<<argc, argc > 2 ? 32 : 128>>>(p, argc);
  varying<<<1, count()>>>(p, argc);
  cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {2, 1, 1};
  cudaLaunchConfig_t config = {8, 64, 0, nullptr, &attribute, 1};
  cudaLaunchKernelEx(&config, clustered, p, 1);
}
"""
# Correct within one warp only.
WARP_WIDE = """.shared .b32 box[64]; mov.u32 %r1, %tid.x; mov.u32 %r2, box; mad.lo.u32 %r3, %r1, 4, %r2;
st.shared.u32 [%r3], %r1; bar.warp.sync -1; ld.shared.u32 %r4, [box];"""


def row(threads):
    return threads, 1, 1


def decided(body, *launches, spec=None, **options):
    text = kernel_text(body, **{"threads": None} | options)
    source = Source("k.cu", text, spec and parse_spec(spec), launches={"k": launches})
    (result,) = Batch([Request(source, Options(advice=False))]).run()[0].results
    return result


@needs_nvcc
def test_the_compiler_says_what_is_constant(tmp_path):
    (tmp_path / "k.cu").write_text(PROGRAM)
    (source,) = collect(tmp_path / "k.cu")
    found = {short_name(name): set(shapes) for name, shapes in source.launches.items()}
    assert {(shape.block, shape.grid) for shape in found.pop("plain")} == {((8, 8, 1), (4, 2, 1))}
    assert found == {
        "sized<64>": {Shape(row(32), None, row(1), 256, (None, 64))},
        "sized<128>": {Shape(row(64), None, row(1), 512, (None, 128))},
        "wrapped": {Shape(row(96), None, row(1), 0, (None, 0)), Shape(None, None, row(1), 0, (None, 0), True)},
        "chosen": {Shape(row(threads), None, None, 0, (None, None)) for threads in (32, 128)},
        "varying": {Shape(None, None, row(1), 0, (None, None))},
        "clustered": {Shape(row(64), row(2), row(8), 0)},
    }


def test_every_launch_is_verified():
    assert decided(WARP_WIDE, Shape(row(32)), Shape(row(16))).verdict == "proved"
    result = decided(WARP_WIDE, Shape(row(32)), Shape(row(64), origin="k.cu:9"), Shape(row(16)))
    assert (result.verdict, result.assumptions[0]) == ("violated", "a launch as at k.cu:9, with block [64, 1, 1]")


def test_a_launch_that_is_not_constant_is_no_pass():
    result = decided(WARP_WIDE, Shape(row(32), origin="k.cu:1"), Shape(origin="k.cu:1"))
    assert (result.verdict, "k.cu:1 is not constant" in result.reasons[0].cause) == ("unknown", True)
    result = decided(WARP_WIDE, Shape(row(32)), Shape(is_up_to_callers=True))
    assert (result.verdict, "no caller in another file" in result.assumptions[0]) == ("proved", True)


def test_a_launch_that_would_fail_is_set_aside_in_words():
    result = decided(WARP_WIDE, Shape(row(32)), Shape(row(64)), directives=".maxntid 32")
    assert (result.verdict, "at most 32 threads" in result.assumptions[0]) == ("proved", True)


def test_the_spec_goes_before_the_source():
    assert decided(WARP_WIDE, Shape(row(32)), spec="launch.block = 64").verdict == "violated"


def test_constant_arguments_excuse_a_size_that_does_not_fit_but_no_race():
    index = ".shared .b32 box[4]; ld.param.u32 %r1, [n]; mov.u32 %r2, box; mad.lo.u32 %r3, %r1, 4, %r2;"
    sized = f"{index} mov.u32 %r4, %tid.x; setp.eq.u32 %p1, %r4, 0; @%p1 st.shared.u32 [%r3], 1;"
    racy = ".shared .b32 w; ld.param.u32 %r1, [n]; setp.eq.u32 %p1, %r1, 9; mov.u32 %r2, %tid.x;"
    racy += " @%p1 st.shared.u32 [w], %r2;"
    fits, leaves, races = (
        decided(body, Shape(row(32), arguments=(n,)), params=".param .u32 n")
        for body, n in [(sized, 3), (sized, 4), (racy, 3)]
    )
    assert [result.verdict for result in (fits, leaves, races)] == ["proved", "violated", "violated"]
    assert "parameter 0 = 3" in fits.assumptions[0]
    assert "with other arguments" in fits.reasons[0].cause


def test_flags_go_before_the_spec(cli):
    Path("k.ptx").write_text(kernel_text(WARP_WIDE, threads=None))
    Path("k.toml").write_text("launch = { block = 32, grid = 2 }")
    result = cli("verify", "k.ptx", "--block", "64x1", "--shared", "0", "--no-advice")
    assert result.exit_code == 1
    assert "k.toml, with grid [2, 1, 1]\n" in result.stdout and "command line, with block [64, 1, 1]" in result.stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--block 0", "positive"), ("--block 64", "the command line: `k` needs"), ("--cluster 2 --grid 3", "multiple")],
)
def test_flags_that_do_not_fit(cli, flags, cause):
    result = cli("verify", "-", *flags.split(), input=kernel_text(""))
    assert (result.exit_code, cause in result.stderr) == (2, True)


@needs_nvcc
def test_a_project_is_built_for_each_architecture_and_launched_from_another_file(cli):
    Path("build").mkdir()
    Path("k.cu").write_text(
        "__global__ void k(int* p) { __shared__ int box[N]; box[threadIdx.x] = 1;\n"
        "#if __CUDA_ARCH__ < 900\n__syncthreads();\n#endif\np[threadIdx.x] = box[N - 1 - threadIdx.x]; }"
    )
    Path("launch.cuh").write_text("__global__ void k(int*); void run(int* p) { k<<<1, 64>>>(p); }")
    Path("main.cu").write_text('#include "launch.cuh"')
    both = " ".join(f"--generate-code=arch=compute_{n},code=[compute_{n},sm_{n}]" for n in (80, 90))
    entries = [
        {"directory": ".", "file": "../k.cu", "command": f"ccache nvcc -DN=64 {both} -x cu -dc ../k.cu -o k.o"},
        {"directory": ".", "file": "../main.cu", "arguments": ["nvcc", "-MD", "-MF", "m.d", "-c", "../main.cu"]},
        {"directory": ".", "file": "../host.cpp", "command": "c++ -c ../host.cpp"},
    ]
    Path("build/compile_commands.json").write_text(json.dumps(entries))
    report = json.loads(cli("verify", "build/compile_commands.json", "--format", "json", "--no-advice").stdout)
    assert [(k["file"], k["verdict"]) for k in report["kernels"]] == [
        ("k.cu(sm_80)", "proved"),
        ("k.cu(sm_90)", "violated"),
    ]
    assert [path.name for path in Path("build").iterdir()] == ["compile_commands.json"]


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({}, "holds a list"),
        ([], "none of its commands"),
        ([{"file": "k.cu"}], "entry 1 needs"),
        ([{"directory": ".", "file": "k.cu", "command": "nvcc '"}], "cannot be split"),
        ([{"directory": ".", "file": "k.cu", "command": "clang++ -c k.cu"}], "does not build it with nvcc"),
    ],
)
def test_a_bad_database(tmp_path, entries, cause):
    (tmp_path / "compile_commands.json").write_text(json.dumps(entries))
    with pytest.raises(InputError, match=cause):
        collect(tmp_path / "compile_commands.json")
