import json
from importlib.util import find_spec

import pytest
from support import SPECS, kernel_text

import fenceproof

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="triton is not installed")

COMPILE = f"""
import runpy
compile_matmul = runpy.run_path({str(SPECS / "triton/kernel.py")!r})["compile_matmul"]
"""
# Inline PTX that makes all threads store their own index to one word of shared memory.
RACY = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def racy(out):
    code: tl.constexpr = "{ .shared .b32 word; st.shared.b32 [word], $1; mov.b32 $0, $1; }"
    index = tl.arange(0, 128)
    tl.store(out + index, tl.inline_asm_elementwise(code, "=r,r", [index], tl.int32, False, 1))

def test_racy():
    triton.compile(triton.compiler.ASTSource(racy, {"out": "*i32"}), target=GPUTarget("cuda", 90, 32))
"""


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(pytester.path / "cache"))
    return pytester


def test_path():
    result = fenceproof.verify(SPECS / "ring", advice=False)
    assert [kernel.verdict for kernel in result.kernels] == ["violated", "proved"]
    assert (bool(result), result.verdict, [f.kind for f in result.findings]) == (False, "violated", ["proxy-race"])
    assert "error[proxy-race]" in str(result)
    assert json.loads(result.render("json"))["schema"] == 1


def test_text_with_a_spec_as_text_or_file(tmp_path):
    text = kernel_text("", threads=None)
    (tmp_path / "s.toml").write_text("launch.block = 32")
    assert fenceproof.verify(text).verdict == "unknown"
    assert not fenceproof.verify(text)
    assert fenceproof.verify(text, "launch.block = 32")
    assert fenceproof.verify(text, tmp_path / "s.toml")


def test_bad_input_raises():
    with pytest.raises(fenceproof.InputError, match=r"<ptx>:8: `%q` is not"):
        fenceproof.verify(kernel_text("mov.u32 %q, 0;"))
    with pytest.raises(fenceproof.InputError, match="no kernel fits"):
        fenceproof.verify(kernel_text(""), kernel="other")
    with pytest.raises(TypeError, match="not int"):
        fenceproof.verify(3)
    with pytest.raises(ValueError, match="engine"):
        fenceproof.verify(kernel_text(""), engine="slow")


def test_fixture_fails_with_the_report(project):
    project.makepyfile(f"""
        def test_good(assert_proved):
            assert_proved({str(SPECS / "ring/fixed.ptx")!r})

        def test_bad(assert_proved):
            assert_proved({str(SPECS / "ring/bug.ptx")!r}, advice=False)
    """)
    result = project.runpytest_subprocess()
    result.assert_outcomes(passed=1, failed=1)
    assert "error[proxy-race]" in result.stdout.str()


@needs_triton
def test_compiled_triton_kernel_is_verified_once(project):
    project.makepyfile(COMPILE + "def test_it(assert_proved):\n    assert_proved(compile_matmul())")
    result = project.runpytest_subprocess("--fenceproof")
    assert result.ret == 0
    assert "`assert_proved` has verified every kernel" in result.stdout.str()


@needs_triton
def test_flag_fails_the_run_on_a_racy_kernel(project):
    project.makepyfile(test_good=COMPILE + "def test_it():\n    compile_matmul()", test_racy=RACY)
    assert project.runpytest_subprocess("--fenceproof", "test_good.py").ret == 0
    # This time the matmul comes from Triton's cache, and through a worker of pytest-xdist if that is installed.
    result = project.runpytest_subprocess("--fenceproof", *(["-n1"] if find_spec("xdist") else []))
    result.assert_outcomes(passed=2)
    assert result.ret == 1
    result.stdout.fnmatch_lines_random(["matmul: proved*", "racy: violated*", "FAILED fenceproof*"])


def test_the_result_says_which_kernels_were_left_out():
    text = kernel_text("", before=".entry other() { ret; }")
    result = fenceproof.verify(text.encode("utf-16"), kernel="k")
    assert result and "`other`" in result.notices[0] and result.notices[0] in str(result)
