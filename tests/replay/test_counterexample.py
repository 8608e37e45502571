import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from replay_examples import unfenced_store
from support import load

from fenceproof.errors import InputError
from fenceproof.replay import counterexample as module
from fenceproof.replay import describe, read_counterexample, replay, save_counterexamples
from fenceproof.replay.counterexample import dump_counterexample, parse_counterexample
from fenceproof.replay.errors import CannotRun
from fenceproof.replay.launches import job_of
from fenceproof.replay.plans import plan
from fenceproof.replay.program import programs
from fenceproof.results import KernelResult

VERSION_1 = Path(__file__).parent / "version-1.json"


def saved(folder, example, *findings):
    parsed, _, launch = load(example.ptx)
    result = KernelResult("k.ptx", "../k<int>", "violated", findings=findings)
    return save_counterexamples(folder, parsed, parsed.entries[0], launch, result)


def test_a_file_gives_back_what_was_stored():
    example = unfenced_store()
    back = parse_counterexample(dump_counterexample(example), "x")
    assert (back.finding, back.ptx, back.control) == (example.finding, example.ptx, example.control)
    assert (back.launch.block, back.launch.params) == (example.launch.block, example.launch.params)


def test_version_1_still_opens():
    example = read_counterexample(VERSION_1)
    subject, control = programs(example)
    assert example.finding.kind == "proxy-race" and len(example.witness.order) == 2
    assert control is not None and job_of(subject).arena.tensors


def test_each_error_gets_a_file_of_its_own_inside_the_folder(tmp_path):
    example = unfenced_store()
    other, warning = replace(example.finding, message="another"), replace(example.finding, severity="warning")
    paths = saved(tmp_path / "new" / "folder", example, example.finding, other, warning)
    assert {path.parent for path in paths} == {tmp_path / "new" / "folder"}
    assert [read_counterexample(path).finding.message for path in paths] == ["a fault", "another"]


def test_a_folder_that_cannot_be_made_is_bad_input(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(InputError, match="cannot write a counterexample"):
        saved(tmp_path / "file", unfenced_store(), unfenced_store().finding)
    assert (tmp_path / "file").read_text() == "mine"


def changed(path, value):
    data = inner = json.loads(VERSION_1.read_text())
    for key in path[:-1]:
        inner = inner[key]
    if value is ...:
        del inner[path[-1]]
    else:
        inner[path[-1]] = value
    return json.dumps(data)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"type": }', r"x:2: not a counterexample file"),
        ("[" * 100_000, "too deep"),
        ('{"schema": 1}', "--save-counterexamples"),
        (lambda: changed(["format"], 2), "format 2 is from a later release"),
        (lambda: changed(["ptx"], ...), "lacks the key `ptx`"),
        (lambda: changed(["ptx"], "\ud800"), "`ptx` must be a string"),
        (lambda: changed(["launch", "block"], [1, 0, 1]), r"`launch.block\[1\]` must be an integer in 1"),
        (lambda: changed(["launch", "block"], [64, 64, 1]), "more than 1024 threads"),
        (lambda: changed(["finding", "witness", "order", 0, "cta"], 99), "names a CTA"),
    ],
)
def test_a_bad_file_names_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        parse_counterexample(text if isinstance(text, str) else text(), "x")


def test_a_key_from_a_later_release_is_skipped():
    assert parse_counterexample(changed(["finding", "colour"], "red"), "x") == read_counterexample(VERSION_1)


def test_a_huge_file_is_refused(monkeypatch):
    monkeypatch.setattr(module, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="larger than the limit"):
        read_counterexample(VERSION_1)


def test_a_files_text_cannot_drive_the_terminal():
    def no_gpu(job, assembler):
        raise CannotRun("none")

    example = parse_counterexample(changed(["finding", "message"], "\x1b[2Jhello"), "x")
    assert "?[2Jhello" in describe(replay(example, open_bench=no_gpu))


def paths_in(data, path=()):
    items = data.items() if isinstance(data, dict) else enumerate(data[:2]) if isinstance(data, list) else ()
    for key, value in items:
        yield (*path, key)
        yield from paths_in(value, (*path, key))


NUMBERS = st.sampled_from([-1, 0, 1, 3, 1023, 1 << 31, 1 << 63, 1 << 200])
VALUES = st.recursive(NUMBERS | st.none() | st.just(...) | st.floats() | st.text(max_size=5), st.lists, max_leaves=3)


@settings(max_examples=250)
@given(st.data())
def test_no_change_of_one_field_gives_a_traceback(data):
    path = data.draw(st.sampled_from(list(paths_in(json.loads(VERSION_1.read_text())))))
    value = data.draw(NUMBERS | VALUES.filter(lambda value: value is ... or "Ellipsis" not in repr(value)))
    with suppress(InputError, CannotRun):
        example = parse_counterexample(changed(path, value), "x")
        subject, _ = programs(example)
        job_of(subject).arena.parameters(0, lambda tensor, address: bytes(128))
        assert all(".entry" in subject.batch(steering, 1).ptx for steering in plan(example, subject.module))
