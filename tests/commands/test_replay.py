import json
from pathlib import Path

import pytest
from replay_examples import ptx, unfenced_store

from fenceproof.replay import Outcome
from fenceproof.replay.counterexample import dump_counterexample


@pytest.fixture
def saved(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Path("found.json").write_text(dump_counterexample(unfenced_store()))
    return "found.json"


def test_without_a_gpu_it_cannot_run(cli, saved):
    done = cli("replay", saved, "--format", "json")
    assert (done.exit_code, json.loads(done.stdout)["result"]) == (3, "cannot run")
    assert cli("replay", saved).stdout.startswith("cannot run: proxy-race")


@pytest.mark.parametrize(
    ("contents", "message"),
    [(b"\x7fELF\xff", "not text"), (ptx().encode(), "not a counterexample"), (None, "No such")],
)
def test_another_file_is_bad_input(cli, contents, message):
    if contents:
        Path("x").write_bytes(contents)
    done = cli("replay", "x")
    assert done.exit_code == 2 and message in done.stderr


def test_a_control_with_other_parameters_is_bad_input(cli, saved):
    Path("mine.ptx").write_text(ptx("", params=".param .u32 n"))
    done = cli("replay", saved, "--control", "mine.ptx")
    assert done.exit_code == 2 and "takes other parameters" in done.stderr


def test_another_spec_gives_the_launch(cli, saved, monkeypatch):
    seen = []
    monkeypatch.setattr("fenceproof.commands.replay.replay", lambda found, **_: seen.append(found) or Outcome(found))
    Path("real.toml").write_text("[launch]\ngrid = [7, 1, 1]\n[params]\n1 = { buffer = 8192 }")
    cli("replay", saved, "--spec", "real.toml")
    assert seen[0].witness.grid == (7, 1, 1)
    assert [param.buffer.size for param in seen[0].launch.params.values()] == [256, 8192]
    Path("real.toml").write_text("[launch]\nblock = [32, 1, 1]")
    done = cli("replay", saved, "--spec", "real.toml")
    assert done.exit_code == 2 and "block or cluster" in done.stderr
