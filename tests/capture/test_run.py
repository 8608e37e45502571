"""`fenceproof run`, with the trace that `program/program.cu` left on an H200 in place of a GPU."""

import json
import re
import sys
from pathlib import Path

import pytest
from support import kernel_text

from fenceproof.capture.driver import injection
from fenceproof.capture.driver.code import Module
from fenceproof.errors import InputError
from fenceproof.inputs.toolkit import find_tool

TRACE = Path(__file__).with_name("program") / "trace.tar.xz"
REPLAY = ["sh", "-c", f'tar -xf "{TRACE}" -C "$FENCEPROOF_TRACE"']

needs_cuobjdump = pytest.mark.skipif(not find_tool("cuobjdump"), reason="cuobjdump is not installed")


@pytest.fixture
def run(cli, monkeypatch):
    monkeypatch.setattr(injection, "environment", lambda scratch: {"FENCEPROOF_TRACE": str(scratch)})
    return lambda *options, program=REPLAY: cli("run", "--format=json", *options, "--", *program)


def verdicts(result):
    return sorted((kernel["short_name"], kernel["verdict"]) for kernel in json.loads(result.stdout)["kernels"])


def notes(result):
    return "\n".join(json.loads(result.stdout)["notices"])


@needs_cuobjdump
def test_each_launch_is_verified_and_saved(run, cli):
    result = run()
    proved = [(name, "proved") for name in ("gather", *["reverse"] * 5, "rotate", "scatter", "shift", "tile")]
    assert (result.exit_code, verdicts(result)) == (1, sorted([*proved, ("clear", "violated"), ("rotate", "violated")]))
    assert "large enough: `rotate` (block [32, 1, 1]), `gather`, `scatter`, `shift`, `tile`" in notes(result)
    assert re.search(r"recorded sizes only \(set free, they give `out-of-bounds`.*: `reverse`", notes(result))
    assert "unverified: `bare`; nvcc keeps it with `-gencode arch=compute_90a,code=compute_90a`" in notes(result)

    kernels = {kernel["short_name"]: kernel for kernel in json.loads(result.stdout)["kernels"]}
    assert "which has 256 bytes" in kernels["clear"]["findings"][0]["message"]
    assert "since a trace cannot tell whether they are real: `gather`, `scatter`, `shift`" in notes(result)
    for name in "gather", "scatter", "shift":
        assert any("and any contents gave `out-of-bounds`" in text for text in kernels[name]["assumptions"])
    spec = Path(kernels["tile"]["file"]).with_suffix(".toml").read_text()
    for line in "cluster = [2, 1, 1]", "grid = [4, 1, 1]", '"0+128:s64" = { buffer = 4096 }', '"0+136:s32" = 4':
        assert line in spec
    assert "box = [32, 4]\nelement_bytes = 4\nswizzle = 0\nshape = [32, 32]" in spec

    again = cli("verify", "fenceproof-launches", "--format=json", "--no-advice")
    assert (again.exit_code, set(verdicts(again))) == (1, set(verdicts(result)))


@needs_cuobjdump
def test_sizes_that_no_verdict_covers_are_no_pass(run):
    result = run("--kernel=reverse", "--sizes=2")
    assert (result.exit_code, verdicts(result)) == (3, [("reverse", "bounded"), *[("reverse", "proved")] * 2])
    assert "3 more recorded sizes went unverified" in result.stdout


def one_launch(folder, image, pointers, **launch):
    """A program that leaves the trace of one launch of `k`, whose parameters are pointers."""
    events = [
        {"event": "image", "number": 1, "triton_cache": str(folder / "cache").encode().hex()},
        {
            "event": "launch", "name": b"k".hex(), "grid": [2, 1, 1], "block": [1, 1, 1], "cluster": [0, 0, 0],
            "shared": 0, "capability": 90, "parameters": [at.to_bytes(8, "little").hex() for at, _ in pointers],
            "pointers": [[position, 0, before, 64] for position, (_, before) in enumerate(pointers)], **launch,
        },
    ]  # fmt: skip
    (process := folder / "process").mkdir()
    (process / "1.bin").write_bytes(image)
    (process / "trace.jsonl").write_text("".join(json.dumps({"handle": 1, **event}) + "\n" for event in events))
    return ["sh", "-c", f'cp -r "{process}" "$FENCEPROOF_TRACE"']


def two_pointers(body):
    head = "ld.param.u64 %rd1, [k_param_0]; ld.param.u64 %rd2, [k_param_1]; bar.sync 0;"
    return kernel_text(head + body, threads=1, params=".param .u64 k_param_0, .param .u64 k_param_1")


@pytest.mark.parametrize(
    ("body", "before", "verdict"),
    [
        ("ld.global.u32 %r1, [%rd2+-4];", 256, "proved"),
        ("ld.global.u32 %r1, [%rd2+-4];", 0, "violated"),
        ("ld.global.u32 %r1, [%rd2+64];", 256, "violated"),
        # Two CTAs write one word: where data choose it, and where they are only what is written.
        ("ld.global.u32 %r1, [%rd3]; and.b32 %r1, %r1, 4; mov.u32 %r2, %r3; {store}", 0, "proved"),
        ("ld.global.u32 %r2, [%rd3]; mov.u32 %r1, 0; {store}", 0, "violated"),
    ],
)
def test_only_faults_that_the_trace_leaves_in_doubt_are_set_aside(run, tmp_path, body, before, verdict):
    store = "cvt.u64.u32 %rd4, %r1; add.u64 %rd4, %rd4, %rd1; st.global.u32 [%rd4], %r2;"
    text = two_pointers("mov.u32 %r3, %ctaid.x; mad.wide.u32 %rd3, %r3, 4, %rd2;" + body.format(store=store))
    program = one_launch(tmp_path, text.encode(), [(1 << 40, 0), (2 << 40, before)])
    assert verdicts(run(program=program)) == [("k", verdict)]


def test_cubin_is_traced_to_tritons_cache(run, tmp_path):
    for name, cubin, body in ("other", b"\x7fELF1", "trap;"), ("same", b"\x7fELF2", "st.global.u32 [%rd2+64], 0;"):
        (entry := tmp_path / "cache" / name).mkdir(parents=True)
        (entry / "k.cubin").write_bytes(cubin)
        (entry / "k.ptx").write_text(two_pointers(body))
        (entry / "k.ttgir").write_text('tt.func public @k(%x: ptr loc("x"(#loc)), %out: ptr loc("out"(#loc)))')
    result = run(program=one_launch(tmp_path, b"\x7fELF2", [(1 << 40, 0), (2 << 40, 0)]))
    assert "leaves the buffer `out`, which has 64 bytes" in result.stdout


def test_pointer_that_two_parameters_hold_is_an_assumption(run, tmp_path):
    result = run(program=one_launch(tmp_path, two_pointers("").encode(), [(1 << 40, 0)] * 2))
    assert "parameters 0, 1 held the same pointer" in result.stdout


@needs_cuobjdump
def test_next_run_replaces_all_but_what_was_edited(run):
    (kernel,) = json.loads(run("--kernel=tile").stdout)["kernels"]
    spec = Path(kernel["file"]).with_suffix(".toml")
    spec.write_text(spec.read_text().replace("box = [32, 4]", "box = [32, 2]"))
    assert run("--kernel=gather").exit_code == 0
    assert [path for path in spec.parent.glob("tile*") if path.stem != spec.stem] == []
    assert verdicts(run("--kernel=tile")) == [("tile", "violated")]


@pytest.mark.parametrize(
    ("options", "program", "cause"),
    [
        pytest.param(["--kernel=bare"], REPLAY, "had no PTX for this GPU", marks=needs_cuobjdump),
        (["--kernel=rotat"], REPLAY, "no kernel fits"),
        ([], ["true"], "the program launched no kernel"),
        ([], ["sh", "-c", "exit 7"], "it exited with 7"),
        ([], ["./absent"], "cannot start it"),
        (["--arch=sm_90"], [sys.executable, "-c", "pass"], "no kernel of Triton"),
    ],
)
def test_what_verifies_nothing_is_no_pass(run, options, program, cause):
    result = run(*options, program=program)
    assert result.exit_code == 2
    assert cause in result.stderr


@pytest.mark.parametrize("program", [["true"], ["false"]])
def test_run_that_goes_wrong_keeps_what_was_saved(run, tmp_path, program):
    run(program=one_launch(tmp_path, two_pointers("").encode(), [(1 << 40, 0), (2 << 40, 0)]))
    saved = set(Path("fenceproof-launches").iterdir())
    assert run(program=program).exit_code == 2
    assert saved and set(Path("fenceproof-launches").iterdir()) == saved


def test_process_that_was_not_recorded_is_an_error(run):
    fault = json.dumps({"event": "fault", "handle": 0, "cause": b"one subscriber".hex()})
    script = f"cd \"$FENCEPROOF_TRACE\"; mkdir p; printf '%s\\n{{\"cut' '{fault}' > p/trace.jsonl"
    assert "could not be recorded: one subscriber" in run(program=["sh", "-c", script]).stderr


def test_ptx_must_be_one_that_the_gpu_can_run():
    def runs(target):
        return [c for c in (80, 90, 100, 103, 120) if Module(f".target {target}", frozenset()).runs_on(c)]

    assert (runs("sm_90"), runs("sm_100a"), runs("sm_100f")) == ([90, 100, 103, 120], [100], [100, 103])


def test_recorder_builds(tmp_path):
    try:
        assert injection.build_recorder(tmp_path, 13).stat().st_size
    except InputError as error:
        if "no CUPTI" not in error.cause:
            raise
        pytest.skip("CUPTI is not installed")
