import json
import os
import pty
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import SPECS, kernel_text, line_of, needs_nvcc

from fenceproof import repair
from fenceproof.cli import SUMMARIES
from fenceproof.commands import common
from fenceproof.results import KernelResult
from fenceproof.run import worker

RING = SPECS / "ring"
RACY = kernel_text(".shared .b32 word; mov.u32 %r1, %tid.x; st.shared.u32 [word], %r1;")
NO_BLOCK = kernel_text("", threads=None)


def verdicts(result):
    return [kernel["verdict"] for kernel in json.loads(result.stdout)["kernels"]]


@pytest.mark.parametrize("name", ["ring", "wgmma", "cluster", "scan"])
def test_each_example_is_violated_and_its_fix_is_not(cli, name):
    result = cli("verify", SPECS / name, "--format", "json", "--no-advice")
    bug, fixed = verdicts(result)
    assert (result.exit_code, bug) == (1, "violated")
    assert fixed == "proved" or (name, fixed) == ("scan", "bounded")


def test_triton_output_is_proved_with_no_spec(cli):
    result = cli("verify", SPECS / "triton/kernel.ptx")
    assert result.exit_code == 0
    assert "Triton's metadata" in result.stdout


@needs_nvcc
def test_cuda_source_gives_a_finding_at_its_line(cli):
    result = cli("verify", RING / "kernel.cu", "--nvcc-flags", "-DBUG -O3", "--format", "json", "--no-advice")
    (finding,) = json.loads(result.stdout)["kernels"][0]["findings"]
    frames = [frame for site in finding["sites"] for frame in (site, *site["inlined_at"])]
    lines = {frame["source_line"] for frame in frames if frame["source_file"].endswith("kernel.cu")}
    assert finding["kind"] == "proxy-race"
    assert line_of((RING / "kernel.cu").read_text(), "bulk_load(") in lines


@pytest.mark.parametrize(
    ("texts", "status", "expected"),
    [
        ([kernel_text("")], 0, ["proved"]),
        ([kernel_text(""), NO_BLOCK], 3, ["proved", "unknown"]),
        ([NO_BLOCK, RACY], 1, ["unknown", "violated"]),
        (["broken", RACY], 2, ["violated"]),
    ],
)
def test_exit_status_of_several_files(cli, texts, status, expected):
    for number, text in enumerate(texts):
        Path(f"{number}.ptx").write_text(text)
    result = cli("verify", *sorted(os.listdir()), "--format", "json", "--no-advice")
    assert (result.exit_code, verdicts(result)) == (status, expected)


def test_accept_bounded(cli, monkeypatch):
    monkeypatch.setattr(worker, "load_engine", lambda _: lambda *_, **__: KernelResult("k.ptx", "k", "bounded"))
    assert cli("verify", "-", input=kernel_text("")).exit_code == 3
    assert cli("verify", "-", "--accept", "bounded", input=kernel_text("")).exit_code == 0
    assert cli("verify", "-", "--accept", "bounded", input=NO_BLOCK).exit_code == 3


def test_exact_engine(cli):
    assert verdicts(cli("verify", "-", "--engine", "exact", "--format", "json", input=RACY)) == ["violated"]


def test_files_are_written(cli):
    result = cli("verify", RING / "bug.ptx", "--html", "r.html", "--save-counterexamples", "a/b", "--emit-smt", "smt")
    (saved,) = Path("a/b").iterdir()
    assert result.exit_code == 1
    assert f"saved {saved}" in result.stderr
    assert "proxy-race" in Path("r.html").read_text()
    assert list(Path("smt").rglob("*.smt2"))


def test_counterexample_outlives_a_failed_search_for_a_fix(cli, monkeypatch):
    monkeypatch.setattr("fenceproof.repair.repair_kernel", lambda *_, **__: os._exit(9))
    result = cli("verify", "-", "--save-counterexamples", "found", input=RACY)
    assert (result.exit_code, len(os.listdir("found"))) == (1, 1)
    assert "after the verdict" in result.stdout


def test_pattern_may_miss_some_files_but_not_all(cli):
    files = RING / "fixed.ptx", SPECS / "cluster/bug.ptx"
    assert cli("verify", *files, "--kernel", "f*").exit_code == 0
    missed = cli("verify", *files, "--kernel", "fole")
    assert missed.exit_code == 2
    assert "no kernel fits `fole`; found `fold`, `weigh`" in missed.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.ptx"], "gone.ptx: cannot read it"),
        (["bad\x1b[2J.ptx"], "bad\\x1b[2J.ptx"),
        (["k.ptx", "--spec", "bad.toml"], "bad.toml:2: unknown key `blok`; did you mean `block`?"),
        (["k.ptx", "--model", "lax"], "no such model"),
        (["k.ptx", "--timeout", "nan"], "more than 0"),
        (["k.ptx", "--nvcc-flags", "'"], "No closing quotation"),
        (["k.ptx", "--html", "k.ptx"], "would overwrite"),
        (["k.ptx", "--emit-smt", "k.ptx/smt"], "k.ptx/smt"),
    ],
)
def test_bad_usage(cli, arguments, message):
    shutil.copy(RING / "fixed.ptx", "k.ptx")
    Path("bad.toml").write_text("[launch]\nblok = [32]")
    result = cli("verify", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_no_color(cli):
    assert "\x1b[" in cli("verify", "-", input=NO_BLOCK, env={"FORCE_COLOR": "1", "NO_COLOR": None}).stdout
    assert "\x1b[" not in cli("verify", "-", input=NO_BLOCK, env={"FORCE_COLOR": "1", "NO_COLOR": "1"}).stdout


def test_progress_shows_on_a_terminal_and_is_erased(monkeypatch):
    monkeypatch.setattr(common, "_QUIET_SECONDS", -1)
    monkeypatch.setenv("TERM", "xterm")
    with common.progress_line() as progress:
        assert progress is None
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        with common.progress_line() as progress:
            progress(1, 3, ["fold"])
            assert b"[1/3]" in shown.read(1000)
        assert shown.read(1000) == b"\r\x1b[K"


@pytest.mark.parametrize("name", SUMMARIES)
def test_each_command_has_help(cli, name):
    assert f"{name} [OPTIONS]" in cli(name, "--help").stdout


def test_start_up_loads_no_heavy_library():
    code = "import sys, fenceproof.commands.verify, fenceproof.api; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"z3", "numpy", "networkx", "pyparsing", "pycxxfilt", "subprocess"} & set(loaded)


def test_a_search_for_a_fix_that_heeds_no_deadline_is_cut_off(cli, monkeypatch):
    monkeypatch.setattr("fenceproof.repair.repair_kernel", lambda *_, **__: time.sleep(600))
    monkeypatch.setattr("fenceproof.repair.advice_deadline", lambda *_, **__: time.monotonic())
    (kernel,) = json.loads(cli("verify", "-", "--format", "json", "--timeout", "600", input=RACY).stdout)["kernels"]
    assert (kernel["verdict"], kernel["reasons"]) == ("violated", [])


@pytest.mark.parametrize(("seconds", "is_fixed"), [(0, True), (600, False)])
def test_a_finding_does_not_wait_for_a_fix_that_would_come_too_late(cli, monkeypatch, seconds, is_fixed):
    monkeypatch.setattr(repair, "advice_deadline", lambda *_, **__: time.monotonic() + 60)
    monkeypatch.setattr(repair, "proof_seconds", lambda first: seconds if first.verdict == "violated" else None)
    assert ("with this the kernel is proved" in cli("verify", RING / "bug.ptx").stdout) == is_fixed


def test_the_command_solves_graphs_in_another_process():
    code = "from fenceproof import cli, graphs; graphs.solve_with(None); cli.main()"
    ended = subprocess.run([sys.executable, "-c", code, "verify", RING / "fixed.ptx"], capture_output=True)
    assert ended.returncode == 0


def test_the_command_runs_exit_handlers_and_keeps_its_status():
    code = "import atexit; from fenceproof.cli import main; import fenceproof.commands.verify as verify\n"
    code += "verify._made = lambda _: atexit.register(print, 'handled', end='') and None\nmain()"
    ended = subprocess.run([sys.executable, "-c", code, "verify", RING / "bug.ptx"], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout.endswith("handled")) == (1, True)


def test_fixes_wait_for_all_verdicts_and_follow_the_report(cli, monkeypatch):
    def noting(name, function):
        def noted(*arguments, **options):
            with open("order", "a") as order:
                order.write(f"{name} ")
            return function(*arguments, **options)

        return noted

    monkeypatch.setattr(worker, "load_engine", noting("verdict", worker.load_engine))
    monkeypatch.setattr(repair, "repair_kernel", noting("fix", repair.repair_kernel))
    monkeypatch.setattr(repair, "advice_deadline", lambda *_, **__: time.monotonic() + 60)
    monkeypatch.setattr("fenceproof.commands.verify._PATIENCE", -1)
    text = cli("verify", RING / "bug.ptx", RING / "fixed.ptx", "-j1").stdout
    assert Path("order").read_text() == "verdict verdict fix "
    assert text.index("2 kernels:") < text.index("with this the kernel is proved")


def test_all_buffers_refuses_a_proof_that_leaves_one_out(cli, tmp_path):
    row = "ld.param.u64 %rd1, [p]; mov.u32 %r1, %ctaid.x; mad.wide.u32 %rd2, %r1, 4, %rd1; bar.sync 0;"
    update = "ld.global.u32 %r2, [%rd2+4096]; st.global.u32 [%rd2], %r2;"
    (file := tmp_path / "k.ptx").write_text(kernel_text(row + update, threads=1, params=".param .u64 p"))
    lenient, strict = (cli("verify", file, "--format", "json", *flags) for flags in ([], ["--all-buffers"]))
    assert json.loads(lenient.stdout)["kernels"][0]["unchecked_buffers"] == ["parameter 0's buffer"]
    assert (lenient.exit_code, strict.exit_code) == (0, 3)


def test_verbose_lists_the_passes_with_their_times(cli):
    plain, verbose = (cli("verify", RING / "fixed.ptx", *flags).stdout for flags in ((), ("--verbose",)))
    assert all(f" s {name}\n" in verbose and f" s {name}\n" not in plain for name in ("parse", "skeleton", "search"))
