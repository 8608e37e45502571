"""Runs the Action's scripts as a runner would, with a stand-in for the Python that it sets up."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import support
import yaml

from fenceproof.report.kinds import lessons

ACTION = yaml.safe_load((support.ROOT / "action.yml").read_text())
STEPS = {step.get("id"): step for step in ACTION["runs"]["steps"]}
pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="bash is not on PATH")
# Like the real one in a container, it starts only if it is told where its library is.
NEEDS_LIBRARY = '#!/bin/sh\ncase ":$LD_LIBRARY_PATH:" in *":{library}:"*) ;; *) exit 127 ;; esac\n{then}\n'


@pytest.fixture
def run_step(tmp_path):
    programs = {
        "tools/bin/python": "",
        "temp/fenceproof/bin/pip": f'echo "$@" > "{tmp_path}/installed"',
        "temp/fenceproof/bin/fenceproof": f'exec "{sysconfig.get_path("scripts")}/fenceproof" "$@"',
    }
    for name, then in programs.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(NEEDS_LIBRARY.format(library=tmp_path / "tools/lib", then=then))
        (tmp_path / name).chmod(0o755)
    context = {f"inputs.{name}": about["default"] for name, about in ACTION["inputs"].items()}
    context["steps.python.outputs.python-path"] = str(tmp_path / "tools/bin/python")
    runner = {
        "RUNNER_TEMP": "temp",
        "GITHUB_STEP_SUMMARY": "summary.md",
        "GITHUB_OUTPUT": "out",
        "GITHUB_ACTION_PATH": "a",
    }

    def run(name, matrix="null", **inputs):
        context.update({f"inputs.{key}": value for key, value in inputs.items()} | {"toJSON(matrix)": matrix})
        env = os.environ | {key: str(tmp_path / file) for key, file in runner.items()}
        env |= {key: context[value.strip("${} ")] for key, value in STEPS[name]["env"].items()}
        command = ["bash", "-eo", "pipefail", "-c", STEPS[name]["run"]]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
        outputs = dict(re.findall(r"(\w+)=(.*)", (tmp_path / "out").read_text()))
        context.update({f"steps.{name}.outputs.{key}": value for key, value in outputs.items()})
        return done, outputs

    return run


@pytest.mark.parametrize(("variant", "status", "verdict"), [("wrong", 1, "violated"), ("right", 0, "proved")])
def test_the_step_ends_as_the_check_does(tmp_path, run_step, variant, status, verdict):
    (tmp_path / "gpu code").mkdir()
    (tmp_path / "gpu code/k.ptx").write_text(lessons()["proxy-race"].kernel(variant))
    (tmp_path / "gpu code/fenceproof.toml").write_text('[[kernel]]\npath = "k.ptx"\n')
    sarif = "$(false) out.sarif"

    installed, outputs = run_step("install", config="gpu code/fenceproof.toml", sarif=sarif, extras="binaries")
    done, _ = run_step("check")

    assert (installed.returncode, done.returncode) == (0, status), done.stderr
    assert (tmp_path / "installed").read_text().endswith("/a[binaries]\n")
    assert ("file=gpu code/k.ptx,line=" in done.stdout) == bool(status)
    assert f"    {variant}: {verdict}" in (tmp_path / "summary.md").read_text()
    assert len(json.loads(Path(tmp_path, sarif).read_text())["runs"][0]["results"]) == status
    assert list(Path(outputs["cache"]).glob("*.json"))


def test_each_configuration_and_matrix_job_has_its_own_cache(run_step):
    jobs = [("a.toml", "null"), ("b.toml", "null"), ("a.toml", '{"cuda": 13}'), ("a.toml", "null")]
    outputs = [run_step("install", matrix, config=config)[1] for config, matrix in jobs]
    assert len({each["key"] for each in outputs}) == len({each["cache"] for each in outputs}) == 3


def test_the_cache_is_saved_after_a_failed_check():
    last = ACTION["runs"]["steps"][-1]
    assert (last["uses"].partition("@")[0], last["if"].split()[0]) == ("actions/cache/save", "always()")
