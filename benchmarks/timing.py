"""What the speed benchmarks share: timed child processes, and Markdown tables."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import click


@dataclass(frozen=True)
class Run:
    seconds: float
    mebibytes: float  # resident, of the largest process
    status: int
    output: str
    errors: str


def measure(*command):
    # Files, since reading two pipes takes `communicate`, which reaps the child and loses its resource usage.
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        child = subprocess.Popen([str(word) for word in command], stdout=output, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        mebibytes = usage.ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))
        return Run(seconds, mebibytes, child.returncode, output.read(), errors.read())


def middle(runs):
    """The run with the median time."""
    runs = sorted(runs, key=lambda run: run.seconds)
    return runs[len(runs) // 2]


def verify(ptx, timeout, *options, repeat=1):
    """A run of the whole command, and its report of the file's one kernel."""
    command = (sys.executable, "-m", "fenceproof", "verify", ptx, "--format", "json", "--jobs", 1, "--no-advice")
    run = middle(measure(*command, "--timeout", timeout, *options) for _ in range(repeat))
    try:
        (kernel,) = json.loads(run.output)["kernels"]
    except ValueError:
        raise click.ClickException(f"{ptx} gave no report of one kernel:\n{run.errors or run.output}") from None
    return run, kernel


def table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{cpu}, {os.cpu_count()} cores, Python {platform.python_version()}, Z3 {version('z3-solver')}"
