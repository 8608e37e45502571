"""`fenceproof check` with the real engine."""

import json
import os
from pathlib import Path
from xml.etree import ElementTree

import pytest
import support
from click.testing import CliRunner
from faults import RACE
from kernels import SYNC, fill, lines, load, repeat, when

import fenceproof
from fenceproof.cli import main
from fenceproof.project import cache
from fenceproof.prove.tries import Tries
from fenceproof.report.kinds import lessons

WRONG, RIGHT = (lessons()["proxy-race"].kernel(variant).replace(variant, "k") for variant in ("wrong", "right"))
CONFIG = '[[kernel]]\npath = "src/*.ptx"\n'
BASELINE = Path("fenceproof-baseline.json")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("src").mkdir()
    Path("src/k.ptx").write_text(RIGHT)
    Path("fenceproof.toml").write_text(CONFIG)


def run(*arguments):
    return CliRunner().invoke(main, ["check", *arguments], catch_exceptions=False)


def kernels(*arguments):
    return json.loads(run("--format", "json", *arguments).stdout)["kernels"]


def cached(*arguments):
    return [kernel["cached"] for kernel in kernels(*arguments)]


def test_it_turns_red_without_the_fence_and_green_with_it():
    assert run().exit_code == 0
    Path("src/k.ptx").write_text(WRONG)
    result = run()
    assert (result.exit_code, result.stdout.split(":")[0]) == (1, "error[proxy-race]")
    Path("src/k.ptx").write_text(RIGHT)
    assert run().exit_code == 0


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("src/k.ptx", RIGHT.replace("ret;", "bar.sync 0; ret;")),
        ("src/k.toml", "[launch]\ngrid = [1, 1, 1]\n"),
        ("src/k.json", '{"name": "k", "num_warps": 1, "shared": 64}'),
        ("fenceproof.toml", CONFIG + 'model = "strict"\n'),
    ],
    ids=["ptx", "spec", "metadata", "model"],
)
def test_a_change_is_verified_again(file, text):
    assert (cached(), cached()) == ([False], [True])
    Path(file).write_text(text)
    assert True not in cached()


def test_an_edited_model_file_is_verified_again():
    Path("fenceproof.toml").write_text(CONFIG + 'model = "ours.toml"\n')
    Path("ours.toml").write_text("format = 1\n")
    assert (cached(), cached()) == ([False], [True])
    Path("ours.toml").write_text('format = 1\nextends = "default"\n')
    assert cached() == [False]


def test_another_release_verifies_again(monkeypatch):
    run()
    monkeypatch.setattr(cache, "release", lambda: "the next one")
    assert cached() == [False]
    assert len(list(Path(".fenceproof-cache").glob("*.json"))) == 1


def test_only_what_changed_is_verified_again():
    run()
    Path("src/new.ptx").write_text(WRONG)
    assert cached() == [True, False]
    assert cached("--no-cache") == [False, False]


def test_a_cached_finding_is_the_same_finding():
    Path("src/k.ptx").write_text(WRONG)
    (fresh,), (stored,) = kernels(), kernels()
    assert stored == fresh | {"cached": True}


def test_an_undecided_kernel_fails_and_is_tried_again():
    Path("src/k.ptx").write_text(RIGHT.replace("ret;", "frobnicate.shared [tile]; ret;"))
    assert run().exit_code == 3
    assert cached() == [False]


@pytest.mark.parametrize("damage", ["", "[]", '{"results": [{}]}', '{"results": []}'])
def test_a_damaged_cache_is_a_miss(damage):
    run()
    next(Path(".fenceproof-cache").glob("*.json")).write_text(damage)
    assert cached() == [False]


def test_a_cache_that_cannot_be_written_costs_only_time():
    result = run("--cache-dir", "src/k.ptx/cache")
    assert result.exit_code == 0
    assert "not cached" in result.stdout


def test_an_accepted_finding_is_counted_and_hides_no_other():
    Path("src/k.ptx").write_text(WRONG)
    assert run("--accept-findings", "ours to fix").exit_code == 0
    Path("src/k.ptx").write_text("// moved\n\n" + WRONG.replace("ret;", "add.u32 x, t, 1; ret;"))
    result = run()
    assert result.exit_code == 0
    assert "1 accepted error" in result.stdout and "ours to fix" in result.stdout
    later = (
        "st.shared.v4.u32 [tile+16], {t, t, t, t};\ncp.async.bulk.global.shared::cta.bulk_group [g+16], [tile+16], 16;"
    )
    Path("src/k.ptx").write_text(
        WRONG.replace("ret;", f"{later}\ncp.async.bulk.commit_group;\ncp.async.bulk.wait_group 0;")
    )
    result = run()
    assert result.exit_code == 1
    assert "2 errors" in result.stdout and "has lapsed" in result.stdout
    assert run("--accept-findings", "both reviewed").exit_code == 0
    assert [item["reason"] for item in json.loads(BASELINE.read_text())["accepted"]] == ["both reviewed"] * 2


@pytest.mark.parametrize("old_comes_first", [True, False])
def test_an_accepted_finding_hides_no_other_at_the_same_instruction(old_comes_first):
    old, new = "st.shared.v4.u32 [tile], {t, t, t, t};", "st.shared.u32 [tile+16], 1;"
    copy_of_32 = WRONG.replace("[tile], 16", "[tile], 32")
    cleared = copy_of_32.replace(old, f"st.shared.v2.u64 [tile+16], {{g, g}};\nfence.proxy.async;\n{old}")
    Path("src/k.ptx").write_text(cleared)
    assert run("--accept-findings", "ours to fix").exit_code == 0
    Path("src/k.ptx").write_text(cleared.replace(old, f"{old}\n{new}" if old_comes_first else f"{new}\n{old}"))
    assert run().exit_code == 1


def test_accepting_a_deadlock_does_not_pass_the_code_behind_it():
    Path("src/k.ptx").write_text(lessons()["deadlock"].kernel("wrong"))
    assert run("--accept-findings", "ours to fix").exit_code == 3


def test_a_repaired_finding_is_pruned_on_request_only():
    Path("src/k.ptx").write_text(WRONG)
    run("--accept-findings", "ours to fix")
    Path("src/k.ptx").write_text("broken")
    assert run("--prune-baseline").exit_code == 2
    Path("src/k.ptx").write_text(RIGHT)
    assert "no longer found" in run().stdout
    assert len(json.loads(BASELINE.read_text())["accepted"]) == 1
    assert run("--prune-baseline").exit_code == 0
    assert json.loads(BASELINE.read_text())["accepted"] == []


def test_it_works_from_any_folder():
    Path("src/k.ptx").write_text(WRONG)
    run("--accept-findings", "ours to fix")
    os.chdir("src")
    assert [(kernel["file"], kernel["outcome"]) for kernel in kernels()] == [("k.ptx", "accepted")]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ('[[kernel]]\npath = "gone/*.ptx"\n', "fenceproof.toml:4: no file matches"),
        ('[[kernel]]\npath = "src"\nname = "gone"\n', "fenceproof.toml:5: no kernel fits"),
        ('[[kernel]]\npath = "src"\nspec = "gone.toml"\n', "gone.toml"),
    ],
)
def test_a_kernel_that_is_gone_fails_the_run_but_not_the_others(extra, cause):
    Path("fenceproof.toml").write_text(CONFIG + extra)
    result = run()
    assert result.exit_code == 2
    assert cause in result.stderr
    assert "k: proved" in result.stdout


def test_reports_are_written_even_for_a_bad_configuration():
    Path("fenceproof.toml").write_text("kernels = 1")
    assert run("--junit", "out.xml").exit_code == 2
    assert ElementTree.parse("out.xml").getroot().get("errors") == "1"


@pytest.mark.parametrize("arguments", [["--html", "src/k.ptx"], ["--json", str(BASELINE)], ["--accept-findings", " "]])
def test_bad_usage_changes_nothing(arguments):
    assert run(*arguments).exit_code == 2
    assert Path("src/k.ptx").read_text() == RIGHT
    assert not BASELINE.exists()


@support.needs_nvcc
def test_cuda_is_built_in_the_project_folder_and_a_header_counts():
    Path("include").mkdir()
    Path("include/sync.h").write_text("#define SYNC __syncthreads()\n")
    Path("src/k.cu").write_text(
        '#include "sync.h"\n__global__ void __launch_bounds__(64) k(int* out) {\n  __shared__ int tile[64];\n'
        "  tile[threadIdx.x] = out[threadIdx.x];\n  SYNC;\n  out[64 + threadIdx.x] = tile[63 - threadIdx.x];\n}\n"
    )
    Path("fenceproof.toml").write_text('[[kernel]]\npath = "src/k.cu"\nnvcc_flags = "-Iinclude"\n')
    os.chdir("src")
    assert run().exit_code == 0
    Path("../include/sync.h").write_text("#define SYNC\n")
    assert "::error title=data-race in k,file=k.cu,line=" in run("--format", "github").stdout


def test_a_baseline_made_without_tries_still_excuses_its_finding(monkeypatch):
    """A try meets the race of many iterations first, and the first release the one of fewer."""
    late, early = when("%i", "eq", 140, RACE), when("%n", "eq", 70, RACE.replace("u32", "b32"))
    spread = "rem.u32 %r1, %i, 61; mad.lo.u32 %r1, %r1, 64, %data; ld.shared.u32 %y, [%r1];"
    body = lines(fill(4096, 32), SYNC, repeat("%n", spread, late, SYNC), early)
    Path("src/k.ptx").write_text(load(body)[0].text)
    Path("src/k.toml").write_text("[params]\n2 = { min = 0, max = 1000 }\n")
    monkeypatch.setattr("fenceproof.prove.engine._QUICK_PROOF", 50)
    today = kernels()[0]["findings"][0]["sites"]
    with monkeypatch.context() as patch:
        patch.setattr(Tries, "faults", lambda *arguments: iter(()))
        run("--no-cache", "--accept-findings", "known")
    (finding,) = kernels()[0]["findings"]
    assert finding["sites"] != today
    assert finding["accepted"] == "known"


RELU, GELU = (f"_Z4gemmILi128EN3ops4{name}EEvPi" for name in ("Relu", "Gelu"))


def named(*names):
    header, entry = WRONG.split(".visible", 1)
    return header + "".join(f".visible{entry.replace('.entry k', f'.entry {name}')}" for name in names)


def outcomes(*arguments):
    return [kernel["outcome"] for kernel in kernels(*arguments)]


@pytest.mark.parametrize(("accepted", "other"), [(RELU, GELU), ("_Z4foldPi", "_Z4foldPf")])
def test_an_item_excuses_no_other_instantiation_or_overload(accepted, other):
    Path("src/k.ptx").write_text(named(accepted))
    run("--accept-findings", "ours to fix")
    Path("src/k.ptx").write_text(named(other, accepted))
    assert outcomes() == ["violated", "accepted"]


def test_an_item_of_the_first_release_applies_and_can_be_made_exact():
    Path("src/k.ptx").write_text(named(RELU))
    run("--accept-findings", "ours to fix")
    stored = json.loads(BASELINE.read_text())
    del stored["accepted"][0]["signature"]
    stored["accepted"][0]["kernel"] = "gemm<...>"
    BASELINE.write_text(json.dumps(stored), "utf-8-sig")
    result = run()
    assert (result.exit_code, "only in part" in result.stdout) == (0, True)
    assert outcomes("--prune-baseline") == ["accepted"]
    Path("src/k.ptx").write_text(named(GELU))
    assert outcomes() == ["violated"]


def test_an_item_that_quotes_a_source_outside_the_project_still_applies(tmp_path_factory, monkeypatch):
    outside = tmp_path_factory.mktemp("outside") / "k.cu"
    outside.write_text("made-up text")
    Path("src/k.ptx").write_text(WRONG.replace("st.shared", ".loc 1 1 1\nst.shared") + f'.file 1 "{outside}"')
    with monkeypatch.context() as unconfined:
        unconfined.setattr("fenceproof.report.sources.project_of", lambda _: Path("/"))
        run("--accept-findings", "ours to fix")
    assert "made-up" in BASELINE.read_text()
    assert outcomes() == ["accepted"]
    BASELINE.unlink()
    run("--accept-findings", "ours to fix")
    assert "made-up" not in BASELINE.read_text()


def test_all_buffers_refuses_a_cached_proof_that_leaves_one_out():
    row = "ld.param.u64 %rd1, [p]; mov.u32 %r1, %ctaid.x; mad.wide.u32 %rd2, %r1, 4, %rd1; bar.sync 0;"
    update = "ld.global.u32 %r2, [%rd2+4096]; st.global.u32 [%rd2], %r2;"
    Path("src/k.ptx").write_text(support.kernel_text(row + update, threads=1, params=".param .u64 p"))
    codes = []
    for value in ("false", "true", "1"):
        Path("fenceproof.toml").write_text(f"all_buffers = {value}\n{CONFIG}")
        codes.append(run().exit_code)
    assert codes == [0, 3, 2]
    assert fenceproof.verify("src/k.ptx", all_buffers=True).kernels[0].verdict == "unknown"
