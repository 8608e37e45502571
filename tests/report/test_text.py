import os
from dataclasses import replace
from pathlib import Path

import click
import pytest

from fenceproof.frames import lead_frame, shared_depth
from fenceproof.ptx.syntax import SourceLocation
from fenceproof.report import FORMATS, render
from fenceproof.report.entries import Entry
from fenceproof.report.skeleton import condensed, render_skeletons
from fenceproof.report.snippet import marked_span
from fenceproof.report.sources import Place, Sources
from fenceproof.report.wording import threads_phrase
from fenceproof.results import Finding, KernelResult, Site

DIAGNOSTIC = """\
error[proxy-race]: a bulk load can overwrite `ring` before earlier reads of it are done
  --> kernel.cu:5:5 in `fold` (bug.ptx:4)
   |
 5 |     bulk_load(ring[stage], in, &full[stage]);
   |     ^^^^^^^^^ thread 128 writes bytes 0..1024 of `ring`
   |               inlined from copy.cuh:70
...
 7 |     acc += ring[stage][t];
   |     --------------------- threads 0-127 read them (bug.ptx:5, 6)
   |
   = note: `empty[0]` orders the reads before the copy, but no proxy fence lies between them
   = note: one schedule, with parameter 2 = 4:
       1. thread 0                  1st time   reads bytes 0..4 of `ring`   kernel.cu:7
       2. warps 0-3                 1st time   arrive on `empty[0]`         kernel.cu:8
       3. thread 128                4th time   passes its wait              kernel.cu:4
       4. thread 128                4th time   starts the copy              kernel.cu:5
       5. bulk copy of thread 128   4th time   writes `ring`                kernel.cu:5
help: fence the reads before the stage is released
     fence_async_shared();

fold: violated, 1 error (model `default`, 0.4 s)
  checked 2 roles, 1 barrier, 3 memory instructions on 1 buffer
  assumes pointer parameters do not overlap
"""


def inlined(*frames):
    """A site from its frames, outermost first."""
    *outer, inner = (SourceLocation(file, line) for file, line in frames)
    return Site(1, 0, replace(inner, inlined_at=tuple(reversed(outer))))


def test_a_finding_reads_like_a_compiler_error(race):
    assert render([race], "text").startswith(DIAGNOSTIC)


def test_colour_changes_nothing_but_colour(race):
    coloured = render([race], "text", color=True)
    assert "\x1b[31m" in coloured
    assert click.unstyle(coloured) == render([race], "text")


def test_without_the_source_the_ptx_is_quoted(race):
    os.remove("kernel.cu")
    text = render([race], "text")
    assert "--> bug.ptx:4:5 in `fold` (from kernel.cu:5)" in text
    assert " 5 |     ld.shared.u32 %r5, [%r6];\n   |     ------------- threads 0-127 read them" in text


def test_ptx_built_on_the_way_is_not_passed_off_as_a_line_of_its_input(race):
    os.remove("kernel.cu")
    text = render([replace(race, file="lib.so")], "text", ptx_texts={"lib.so": Path("bug.ptx").read_text()})
    assert "--> lib.so, PTX line 4 in `fold`" in text
    assert "cp.async.bulk" in text


def test_an_undecided_kernel_names_its_line_and_remedy(undecided):
    text = render([undecided], "text")
    assert text.startswith("unknown: the box of a tensor map is not known\n  --> bug.ptx:4 in `fold`")
    assert "help: add this to the spec:\n     [[tensor_map]]\n" in text


def test_a_reason_is_traced_to_its_source_line(undecided):
    ptx = '.version 8.0 .target sm_90\n.file 1 "kernel.cu"\n.entry _Z4foldPKi() { .loc 1 8 5\nbar.sync 0;\n}\n'
    assert "--> kernel.cu:8:5 in `fold` (bug.ptx:4)" in render([undecided], "text", ptx_texts={"bug.ptx": ptx})


@pytest.mark.parametrize(
    ("line", "marked"),
    [
        ("  copy<16>(to, from);", "copy"),
        ("  if (first) arrive(&full);  // why", "if (first) arrive(&full)"),
        ("  x = tile[t // 2]  # why", "x = tile[t // 2]"),
    ],
)
def test_a_call_is_marked_by_its_name_and_a_statement_whole(line, marked):
    assert line[slice(*marked_span(Place("k", 1, 3, [line]), is_ptx=False))] == marked


def test_lines_to_paste_stay_lines(race):
    finding = replace(race.findings[0], notes=("say so in the spec:\n[params]\n2 = 8",))
    assert "the spec:\n       [params]\n       2 = 8\n" in render([replace(race, findings=(finding,))], "text")


def test_a_proof_says_what_it_never_reached(race, proof):
    unreached = replace(proof, coverage=replace(proof.coverage, unreached=race.findings[0].sites[:1]))
    assert "no allowed input reaches: kernel.cu:5" in render([unreached], "text")
    assert "no allowed input" not in render([proof], "text")


def test_several_kernels_are_totalled(race, proof):
    assert render([race, proof], "text").endswith("2 kernels: 1 proved, 1 violated\n")


def test_a_long_line_is_cut_around_its_site(race):
    Path("kernel.cu").write_text("\n" * 4 + "x; " * 1000 + "bulk_load();" + " y;" * 1000)
    site = Site(4, 4, SourceLocation("kernel.cu", 5, 3001), "here")
    lines = render([replace(race, findings=(Finding("data-race", "error", "m", (site,)),))], "text").splitlines()
    assert len(lines[3]) < 200
    assert lines[3].index("bulk_load") == lines[4].index("^^^^^^^^^ here")


@pytest.mark.parametrize("format", FORMATS)
def test_no_format_passes_control_characters_on(hostile, format):
    text = render([hostile], format)
    assert "[2J" in text
    assert not set(text) & set("\x1b\r\x00\u202e\udcff")


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_copes_with_a_bare_result(format):
    findings = (Finding("redundant", "warning", "needless", (Site(9),)), Finding("deadlock", "error", "stuck", ()))
    text = render([KernelResult("gone.ptx", "k", "violated", findings=findings)], format)
    assert "needless" in text and "stuck" in text
    assert render([], format).endswith("\n")


@pytest.mark.parametrize(
    ("frames", "lead"),
    [
        ([("k.cu", 1), ("wrappers.cuh", 2), ("sm_30_intrinsics.hpp", 3)], 1),
        ([("include/cutlass/device_kernel.h", 1), ("my_mainloop.hpp", 2), ("include/cute/arch/copy.hpp", 3)], 2),
        ([("include/cutlass/device_kernel.h", 1), ("include/cutlass/mma.hpp", 2), ("include/cute/arch/c.hpp", 3)], 2),
        ([("k.cu", 0), ("wrappers.cuh", 2)], 2),
        ([("/home/me/cuda/k.cu", 1), ("wrappers.cuh", 2)], 1),
    ],
)
def test_the_lead_frame_is_where_the_author_would_look(frames, lead):
    assert lead_frame(inlined(*frames)).line == lead


def test_a_call_that_holds_both_sites_is_looked_into():
    def depth(*sites):
        return shared_depth(Finding("data-race", "error", "", sites))

    assert depth(inlined(("k.cu", 1), ("k.cu", 20)), inlined(("k.cu", 1), ("k.cu", 30))) == 1
    assert depth(inlined(("k.cu", 1), ("k.cu", 20)), inlined(("k.cu", 2), ("k.cu", 30))) == 0


@pytest.mark.parametrize(
    ("written", "stored", "found"),
    [
        ("k.cu", "build/k.cu", True),
        ("/another/checkout/src/k.cu", "src/k.cu", True),
        ("C:\\work\\k.cu", "build/k.cu", True),
        ("/opt/include/cute/util.hpp", "util.hpp", False),
        ("secrets.env", "secrets.env", False),
    ],
)
def test_sources_are_looked_for(tmp_path, monkeypatch, written, stored, found):
    monkeypatch.chdir(tmp_path)
    Path(stored).parent.mkdir(exist_ok=True)
    Path(stored).write_bytes(b"one\x0c\r\ntwo\r\n")
    place = Sources("build/k.ptx").in_source(SourceLocation(written, 2))
    assert (place and (place.file, place.text)) == ((stored, "two") if found else None)


@pytest.mark.parametrize(
    ("threads", "phrase"),
    [
        ([5], "thread 5"),
        (range(32, 64), "warp 1"),
        (range(1, 33), "threads 1-32"),
        (range(0, 128, 32), "threads 0, 32, 64, 96"),
        (range(0, 64, 2), "threads 0, 2, ..., 62"),
    ],
)
def test_threads_are_named_briefly(threads, phrase):
    assert threads_phrase(threads) == phrase


def test_the_skeleton_has_one_row_for_what_was_written_once(race, proof):
    text = render_skeletons([Entry(proof)])
    assert "roles\n  A  warps 0-3\n  B  thread 128\n" in text
    assert (
        "  . B   bulk copy uses   ring 0..1024   kernel.cu:5\n"
        "  A .   reads            ring 0..1024   kernel.cu:7\n"
        "  A .   arrives on       empty[0]       kernel.cu:8\n"
    ) in text
    assert "stopped early" not in text
    assert "stopped early" in render_skeletons([Entry(race)])


def test_targets_are_condensed_without_covering_gaps():
    targets = ["bytes 0..8 of a", "full[1]", "bytes 4..16 of a", "bytes 32..40 of a", "full[0]", "s+16", "s+8", "p 0"]
    assert condensed(targets) == ["bytes 0..16, 32..40 of a", "full[0, 1]", "s+{8, 16}", "p 0"]
