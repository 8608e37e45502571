"""Makes the table of docs/figures.md in three steps. Only the second needs a GPU, and it needs no Z3.

python benchmarks/replay_table.py prepare FOLDER     verifies each faulty kernel, and saves its counterexample
python benchmarks/replay_table.py run FOLDER OUT     replays them, and runs compute-sanitizer on the same launches
python benchmarks/replay_table.py table OUT...       prints Markdown; a later file wins
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import click

from fenceproof.replay import read_counterexample, replay
from fenceproof.replay.assembler import Assembler
from fenceproof.replay.bench import CHILD, Bench
from fenceproof.replay.errors import CannotRun
from fenceproof.replay.launches import job_of
from fenceproof.replay.outcome import as_json
from fenceproof.replay.program import programs
from fenceproof.replay.steering import Steering

SHARED = Path(__file__).resolve().parents[2] / "shared"
TOOLS = ("racecheck", "synccheck")
SANITIZER_PATIENCE = 2.0  # the tools slow a kernel down
only_option = click.option("--only", multiple=True, help="Kernels whose name holds this.")


def faulty_kernels(shared):
    """(name, faulty PTX, the correct twin's path, folder) for all that runs on sm_90."""
    for folder in sorted(path.parent for path in shared.glob("cases/*/case.toml")):
        if tomllib.loads((folder / "case.toml").read_text())["arch"] != "sm_100a":
            yield folder.name, (folder / "bug.ptx").read_text(), folder / "fixed.ptx", folder
    for folder in sorted(path.parent for path in shared.glob("production/*/mutants.toml")):
        if tomllib.loads((folder / "about.toml").read_text())["arch"] == "sm_100a":
            continue
        for mutant in tomllib.loads((folder / "mutants.toml").read_text())["mutant"]:
            lines = (folder / "kernel.ptx").read_text().split("\n")
            for edit in mutant["edits"]:
                lines[edit["line"] - 1] = lines[edit["line"] - 1].replace(edit["old"], edit["new"], 1)
            yield f"{folder.name}.{mutant['name']}", "\n".join(lines), folder / "kernel.ptx", folder


def is_chosen(name, only):
    return not only or any(part in name for part in only)


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--shared", type=click.Path(exists=True, path_type=Path), default=SHARED)
@click.option("--timeout", default="120")
@only_option
def prepare(folder, shared, timeout, only):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text, twin, home in faulty_kernels(shared):
        if not is_chosen(name, only) or (folder / f"{name}.json").exists():
            continue
        with tempfile.TemporaryDirectory() as work:
            Path(work, "kernel.ptx").write_text(text)
            for each in (*home.glob("spec.toml"), *home.glob("kernel.json")):
                shutil.copy(each, work)
            options = ["--timeout", timeout, "--format", "json", "--save-counterexamples", "found"]
            command = [sys.executable, "-m", "fenceproof", "verify", "kernel.ptx", *options]
            (kernel,) = json.loads(subprocess.run(command, cwd=work, capture_output=True).stdout)["kernels"]
            saved = sorted(Path(work).glob("found/*.json"), key=lambda path: path.stat().st_mtime_ns)
            if not saved:
                print(f"{name}: {kernel['verdict']}, no counterexample", flush=True)
                continue
            example = read_counterexample(Path(shutil.copy(saved[0], folder / f"{name}.json")))
        if example.control is None:
            shutil.copy(twin, folder / f"{name}.ptx")
        print(f"{name}: {example.finding.kind}, {'repaired' if example.control else 'no repair'}", flush=True)


def replay_one(path, end, runs, search):
    if time.time() > end:
        return None
    example, twin = read_counterexample(path), path.with_suffix(".ptx")
    control = "repair" if example.control else "twin"
    if example.control is None:
        example = replace(example, control=twin.read_text())
    start = time.time()
    outcome = as_json(replay(example, runs=runs, search=search))
    return {"name": path.stem, "control": control} | outcome | {"seconds": time.time() - start}


def sanitize_one(path, tool, end):
    """One launch with the counterexample's inputs and the watchdogs, but no steering or poison."""
    if time.time() > end:
        return None
    (subject, _), start = programs(read_counterexample(path)), time.time()
    with tempfile.NamedTemporaryFile("r") as log:
        only_ours = ["--kernel-name-exclude", "kne=sentry", "--kernel-name-exclude", "kne=compare"]
        command = ["compute-sanitizer", "--tool", tool, "--log-file", log.name, "--print-limit", "3", *only_ours]
        bench = Bench(job_of(subject, SANITIZER_PATIENCE), Assembler(), [*command, *CHILD])
        try:
            tally = asdict(bench.run(subject.batch(Steering("none", poison=None), 1)))
        except CannotRun as error:
            tally = {"refusal": str(error)}
        finally:
            bench.close()
        return {"name": path.stem, tool: {"launch": tally, "log": log.read()[:4000], "seconds": time.time() - start}}


@main.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("output", type=click.File("a"))
@click.option("--steps", default=",".join(("replay", *TOOLS)), show_default=True)
@click.option("--jobs", default=4, show_default=True)
@click.option("--seconds", default=3600.0, help="Start nothing after this time.")
@click.option("--runs", default=50, show_default=True, help="For each steering.")
@click.option("--search", default=6.0, show_default=True, help="Seconds.")
@only_option
def run(folder, output, steps, jobs, seconds, runs, search, only):
    paths = [path for path in sorted(folder.glob("*.json"), key=lambda p: "." in p.stem) if is_chosen(path.stem, only)]
    end = time.time() + seconds
    with ProcessPoolExecutor(jobs) as pool:
        for step in steps.split(","):
            replay_work = partial(replay_one, end=end, runs=runs, search=search)
            work = replay_work if step == "replay" else partial(sanitize_one, tool=step, end=end)
            for done in as_completed([pool.submit(work, path) for path in paths]):
                if row := done.result():
                    print(json.dumps(row), file=output, flush=True)


def score(tally):
    return f"{tally['wrong'] + tally['hung'] + tally['trapped']} of {tally['runs']}"


def replay_cells(row):
    trials = row["trials"]
    if not trials:
        return [row["result"], row["reason"], "", ""]
    controls = {key: sum(trial["control"][key] for trial in trials) for key in ("wrong", "hung", "trapped", "runs")}
    control = score(controls) + (" (twin)" if row["control"] == "twin" else "")
    steering = row["steering"] and row["steering"].replace(", shrunk", "")
    best = next((trial["kernel"] for trial in reversed(trials) if trial["steering"] == steering), None)
    if best is None:
        why = "the machine code says why" if row["machine_code"] else ""
        return [f"**{row['result']}**", why, score(trials[0]["kernel"]), control]
    harm = max(("wrong", "hung", "trapped"), key=best.get)
    return [f"{score(best)} {harm}", steering, score(trials[0]["kernel"]), control]


def sanitizer_cell(report):
    if report is None or "refusal" in report["launch"]:
        return "not run"
    if re.search(r"(Error|Warning): (Race|Potential)|Barrier error", report["log"]):
        return "**reports**"
    return "trap" if report["launch"]["trapped"] else "hang" if report["launch"]["hung"] else "silent"


@main.command()
@click.argument("outputs", type=click.File(), nargs=-1, required=True)
def table(outputs):
    rows = {}
    for line in (line for output in outputs for line in output):
        row = json.loads(line)
        rows.setdefault(row["name"], {}).update(row)
    columns = ("kernel", "finding", "failed runs", "steering", "unsteered", "control", *TOOLS)
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for name, row in sorted(rows.items(), key=lambda item: ("." in item[0], item[1].get("kind", ""), item[0])):
        if "result" in row:
            cells = [name, row["kind"], *replay_cells(row), *(sanitizer_cell(row.get(tool)) for tool in TOOLS)]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
