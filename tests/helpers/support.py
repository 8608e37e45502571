"""Small helpers for tests: `import support`."""

import shutil
import tomllib
from pathlib import Path

import pytest

from fenceproof.launch import parse_spec, resolve_launch
from fenceproof.ptx import kernel_of, parse

ROOT = Path(__file__).resolve().parents[2]
SPECS = ROOT / "specs"
SHARED = ROOT.parent / "shared"

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")
needs_ptxas = pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas is not on PATH")


def shared(relative):
    """A path under ../shared, which holds others' kernels and litmus tests. Skips the test if it is absent."""
    if not (SHARED / relative).exists():
        pytest.skip(f"../shared/{relative} is absent", allow_module_level=True)
    return SHARED / relative


def cases(*topics):
    """The folders of ../shared/cases on some topics."""
    files = sorted(shared("cases").glob("*/case.toml"))
    return [path.parent for path in files if tomllib.loads(path.read_text()).get("topic", "basics") in topics]


def kernel_text(body, *, threads=32, params="", before="", directives="", target="sm_90a"):
    """PTX of a kernel `k` that has %p0-31, %rs0-31, %r0-63, %f0-31 and %rd0-31.

    `params` is its parameter list, `before` what stands above it, and `directives` what follows `.reqntid`.
    """
    block = f".reqntid {threads}" if threads else ""
    return (
        f".version 9.0\n.target {target}\n.address_size 64\n{before}\n"
        f".visible .entry k({params}) {block} {directives}\n"
        "{\n.reg .pred %p<32>; .reg .b16 %rs<32>; .reg .b32 %r<64>; .reg .f32 %f<32>; .reg .b64 %rd<32>;\n"
        f"{body}\nret;\n}}\n"
    )


def load(text, spec=""):
    """(module, kernel, launch) of the spec's kernel, or else the first: the first arguments of an engine."""
    module, parsed = parse(text, "k.ptx"), parse_spec(spec)
    kernel = kernel_of(module, next((e for e in module.entries if e.name == parsed.kernel), module.entries[0]))
    return module, kernel, resolve_launch(kernel, parsed)


def line_of(text, fragment):
    """The number of the only line that holds `fragment`."""
    (number,) = [number for number, line in enumerate(text.split("\n"), 1) if fragment in line]
    return number
