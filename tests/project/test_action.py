"""Runs the Action's last step as a runner would, with the installed command in place of its own install."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import support
import yaml

from fenceproof.report.kinds import lessons

ACTION = yaml.safe_load((support.ROOT / "action.yml").read_text())


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not on PATH")
@pytest.mark.parametrize(("variant", "status", "verdict"), [("wrong", 1, "violated"), ("right", 0, "proved")])
def test_the_step_ends_as_the_check_does(tmp_path, variant, status, verdict):
    (tmp_path / "gpu code").mkdir()
    (tmp_path / "gpu code/k.ptx").write_text(lessons()["proxy-race"].kernel(variant))
    (tmp_path / "gpu code/fenceproof.toml").write_text('[[kernel]]\npath = "k.ptx"\n')
    (tmp_path / "temp/fenceproof").mkdir(parents=True)
    (tmp_path / "temp/fenceproof/bin").symlink_to(sysconfig.get_path("scripts"))
    given = {"config": "gpu code/fenceproof.toml", "sarif": "$(false) out.sarif"}
    inputs = {
        f"${{{{ inputs.{name} }}}}": given.get(name, about["default"]) for name, about in ACTION["inputs"].items()
    }
    step = ACTION["runs"]["steps"][-1]
    env = os.environ | {name: inputs[value] for name, value in step["env"].items()}
    env |= {"RUNNER_TEMP": str(tmp_path / "temp"), "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md")}

    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", step["run"]],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
        timeout=120,
    )

    assert done.returncode == status, done.stderr
    assert ("file=gpu code/k.ptx,line=" in done.stdout) == bool(status)
    assert f"    {variant}: {verdict}" in (tmp_path / "summary.md").read_text()
    assert len(json.loads(Path(tmp_path, given["sarif"]).read_text())["runs"][0]["results"]) == status
