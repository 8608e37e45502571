"""Programs run in a process of their own: kernels stay in Triton's memory, and recording changes the environment."""

import os
import subprocess
import sys
from importlib.util import find_spec
from xml.etree import ElementTree

import pytest

import fenceproof

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="triton is not installed")

# With SHARED, inline PTX makes all threads store their own index to one word of shared memory.
KERNELS = """
import triton, triton.language as tl

@triton.jit
def fill(out, first, SHARED: tl.constexpr):
    index = tl.arange(0, 128) + first
    if SHARED:
        code: tl.constexpr = "{ .shared .b32 word; st.shared.b32 [word], $1; mov.b32 $0, $1; }"
        index = tl.inline_asm_elementwise(code, "=r,r", [index], tl.int32, False, 1)
    tl.store(out + tl.arange(0, 128), index + tl.sum(index))

OUT = triton.runtime.MockTensor(tl.int32)

def launch(shared):
    return fill[(1,)](OUT, 5, SHARED=shared)
"""


@pytest.fixture
def project(pytester, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    pytester.makepyfile(kernels=KERNELS)
    return pytester


def cases_in(path):
    cases = ElementTree.parse(path).iter("testcase")
    return {case.get("name"): case.findtext("failure") for case in cases if case.get("classname") == "fenceproof"}


@needs_triton
def test_launch_with_no_gpu(project):
    script = project.makepyfile("""
        import fenceproof, triton
        from kernels import OUT, fill, launch

        tuned = triton.autotune([triton.Config({"SHARED": s}) for s in (False, True)], [], cache_results=True)(fill)
        for _ in range(2):  # the second time, Triton has both in memory
            with fenceproof.record("sm_80") as kernels:
                tuned[(1,)](OUT, 5)
            result = fenceproof.verify(kernels, advice=False)
            print([kernel.verdict for kernel in result.kernels], "SHARED=True" in str(result))
        assert not tuned.cache and triton.runtime.driver._active is None

        with fenceproof.record("sm_90"):
            compiled = launch(False)
        assert ".target sm_90a" in compiled.asm["ptx"]
        for size in 512, 508:
            print(fenceproof.verify(compiled, f"launch.grid = 1\\nparams.out.buffer = {size}", advice=False).verdict)
    """)
    result = project.runpython(script)
    assert result.outlines == [*["['proved', 'violated'] True"] * 2, "proved", "violated"], result.stderr.str()
    assert not list(project.path.parent.glob("triton/*/*.autotune.json"))


@needs_triton
def test_pytest_sees_imports_and_children_and_writes_junit(project):
    project.makeconftest("import kernels\nkernels.launch(False)")
    project.makepyfile("""
        import subprocess, sys
        def test_it():
            subprocess.run([sys.executable, "-c", "import kernels; kernels.launch(True)"], check=True)
    """)
    result = project.runpytest_subprocess("--fenceproof-arch=sm_80", "--junitxml=out.xml")
    result.assert_outcomes(passed=1)
    assert result.ret == 1
    good, racy = (
        cases_in(project.path / "out.xml")[f"fill[SHARED={s}, num_warps=4, num_stages=3]"] for s in (False, True)
    )
    assert good is None
    assert "error[data-race]" in racy


def test_pytest_fails_if_it_verified_nothing(project):
    project.makepyfile("def test_it(): pass")
    assert project.runpytest("--fenceproof", "--fenceproof-accept=unknown", "--junitxml=out.xml").ret == 1
    assert "nothing was verified" in cases_in(project.path / "out.xml")["input"]
    assert project.runpytest("--fenceproof", "--collect-only").ret == 0
    assert project.runpytest("--fenceproof-arch=hopper").ret == pytest.ExitCode.USAGE_ERROR


def test_empty_recording_is_no_pass_and_leaves_no_trace():
    before = dict(os.environ)
    with fenceproof.record() as kernels:
        assert dict(os.environ) != before
    assert dict(os.environ) == before
    with pytest.raises(fenceproof.InputError, match="nothing was verified"):
        fenceproof.verify(kernels)


def test_child_keeps_its_own_sitecustomize(pytester, monkeypatch):
    pytester.makepyfile(sitecustomize="MARK = 7")
    monkeypatch.setenv("PYTHONPATH", str(pytester.path), prepend=os.pathsep)
    with fenceproof.record():
        code = "import sys, sitecustomize; print(sitecustomize.MARK, 'fenceproof.capture.hooks' in sys.modules)"
        assert subprocess.check_output([sys.executable, "-c", code]) == b"7 True\n"


@needs_triton
def test_kernel_without_ptx_is_an_error_and_the_program_goes_on(project, monkeypatch):
    monkeypatch.setenv("TRITON_STORE_BINARY_ONLY", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(project.path / "cache"))
    with fenceproof.record("sm_80") as kernels:
        assert project.runpython_c("import kernels; kernels.launch(False)").ret == 0
    with pytest.raises(fenceproof.InputError, match="has no PTX"):
        fenceproof.verify(kernels)
