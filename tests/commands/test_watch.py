import json
import time
from pathlib import Path

import pytest
from support import kernel_text, line_of, needs_nvcc

from fenceproof.commands import verify, watch
from fenceproof.inputs.source import Reading

STORE = ".shared .b32 word; mov.u32 %r1, %tid.x;\nst.shared.u32 [word], {};"


def module(first, second):
    return kernel_text(second, before=f".entry first() .reqntid 32 {{ .reg .b32 %r1;\n{first}\nret; }}")


@pytest.fixture
def watched(cli, monkeypatch):
    """Saves each text after a round, and gives the kernels of every round."""

    def run(*texts, file="k.ptx"):
        def saving(*arguments):
            reads = watch.rounds(*arguments)
            yield next(reads)
            for text in texts[1:]:
                Path(file).write_text(text)
                yield next(reads)

        monkeypatch.setattr(verify, "rounds", saving)
        Path(file).write_text(texts[0])
        output = cli("verify", "k.ptx", "--watch", "--format", "json", "--no-advice").stdout
        return [report["kernels"] for report in json.loads(f"[{output.replace('}' + chr(10) + '{', '},{')}]")]

    return run


def test_only_the_kernel_that_changed_is_verified_again(watched):
    right, wrong = STORE.format("1"), STORE.format("%r1")
    texts = module(right, right), module(f"\n\n{wrong}", right), "broken", module(right, right)
    rounds = watched(*texts)
    assert [[(kernel["verdict"], kernel["cached"]) for kernel in kernels] for kernels in rounds] == [
        [("proved", False), ("proved", False)],
        [("violated", False), ("proved", True)],
        [],
        [("proved", False), ("proved", True)],
    ]
    (moved,) = rounds[1][1]["coverage"]["instructions"]
    assert moved["ptx_line"] == line_of(texts[1], "[word], 1")


def test_a_finding_that_has_moved_is_found_again(watched):
    text = module("", STORE.format("%r1"))
    assert [kernels[1]["cached"] for kernels in watched(text, f"\n{text}", f"\n{text}//")] == [False, False, True]


def test_a_changed_spec_counts(watched):
    Path("k.ptx").write_text(kernel_text(STORE.format("%r1"), threads=None))
    rounds = watched("launch.block = 1", "launch.block = 2", file="k.toml")
    assert [kernel["verdict"] for (kernel,) in rounds] == ["proved", "violated"]


@pytest.mark.parametrize("new", ["d/other.ptx", "d/k.toml", "d/k.json"])
def test_a_new_file_is_noticed(cli, new):
    Path("d").mkdir()
    Path("d/k.ptx").write_text(kernel_text(""))
    read = watch.read("d", None, Reading())
    assert read.is_current()
    time.sleep(0.02)  # a folder's time moves only with the clock's tick
    Path(new).touch()
    assert not read.is_current()


@needs_nvcc
def test_a_header_is_watched(cli):
    Path("my header.cuh").write_text("#define VALUE 1")
    Path("k.cu").write_text('#include "my header.cuh"\n__global__ void k(int* p) { *p = VALUE; }')
    read = watch.read("k.cu", None, Reading())
    assert read.is_current()
    Path("my header.cuh").write_text("#define VALUE 22")
    assert not read.is_current()
