"""Removes or weakens each fence, wait and barrier of each production kernel in turn, and verifies the result.

    python benchmarks/mutation.py run RESULTS.jsonl [--only NAME] [--minutes N]
    python benchmarks/mutation.py table RESULTS.jsonl

`run` appends to the file and skips the mutants that it holds as decided, so it can be stopped and started again.
"""

import json
import random
import time
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import click

from fenceproof.errors import Undecided
from fenceproof.inputs import collect, targets_of
from fenceproof.model import load_model
from fenceproof.oracles import interpret
from fenceproof.prove import verify_kernel
from fenceproof.ptx import kernel_of
from fenceproof.ptx.reader import outline
from fenceproof.repair.changes import Editor
from fenceproof.repair.edits import apply_edits
from fenceproof.repair.flow import Flow
from fenceproof.repair.weaken import REMOVED, weakenings
from fenceproof.results import Value, Witness
from fenceproof.run.pool import Pool, Task

PRODUCTION = Path(__file__).resolve().parents[2] / "shared" / "production"
VERDICTS = ("violated", "proved", "bounded", "unknown")
MEGABYTES = 3072
TYPICAL = 384  # the interpreter gives each free parameter the allowed value nearest to this


class SingleInstructions(Flow):
    def copies(self, instruction):
        return [instruction]


def mutants_of(target):
    """In a seeded random order, so that a run which is stopped early is a fair sample."""
    editor = Editor(target.module, SingleInstructions(target.kernel))
    changes = [change for instruction in target.kernel.instructions for change in weakenings(editor, instruction)]
    random.Random(0).shuffle(changes)
    return changes


def key_of(row):
    return row["kernel"], row["line"], row["column"], row["change"]


def interpreted_errors(kernel, launch, deadline):
    """A second opinion, from code that the engine does not share: one concrete run of the first CTAs."""
    free = {key: param for key, param in launch.params.items() if not param.buffer}
    values = tuple(Value(key, param.size, max(param.low, min(param.high, TYPICAL))) for key, param in free.items())
    grid = launch.grid or launch.cluster
    ctas = tuple((x, 0, 0) for x in range(grid[0] if grid[0] <= 4 else launch.cluster[0]))
    witness = Witness(grid, ctas, values, cancelled=((1, 0, 0), (2, 0, 0)))
    try:
        found = interpret.run(kernel, launch, load_model(), witness, deadline)
    except Undecided:
        return None
    return [[violation.kind, sorted(violation.lines)] for violation in found if violation.severity == "error"]


class Violated(Exception):
    pass


def stop_at_error(result):
    if result.verdict == "violated":
        raise Violated(result)


def verify_text(text, target, timeout, send):
    module = outline(text, "mutant.ptx").module(only_entry=target.entry.name)
    kernel, deadline = kernel_of(module, module.entries[0]), time.monotonic() + timeout
    try:
        result = verify_kernel(module, kernel, target.launch, load_model(), deadline=deadline, on_partial=stop_at_error)
    except Violated as violated:
        (result,) = violated.args
    found = [[f.severity, f.kind, f.rule, [site.ptx_line for site in f.sites]] for f in result.findings]
    reasons = [reason.cause for reason in result.reasons]
    unreached = [site.ptx_line for site in result.coverage.unreached]
    send({"verdict": result.verdict, "findings": found, "reasons": reasons, "unreached": unreached})
    if result.verdict == "proved":
        send({"interpreter": interpreted_errors(kernel, target.launch, deadline)})


def verify_apart(text, target, timeout):
    answer = {"verdict": "unknown", "findings": [], "reasons": [], "unreached": []}

    def on_end(ending, seconds):
        answer["seconds"] = round(seconds, 1)
        if ending.how != "done":
            answer["reasons"] = [f"{ending.how} {ending.detail}"]

    pool = Pool(1)
    pool.waiting.append(
        Task(partial(verify_text, text, target, timeout), answer.update, on_end, timeout + 5, MEGABYTES)
    )
    pool.run(lambda: None)
    return answer


def read_rows(path):
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {key_of(row): row for row in rows}


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("results", type=click.Path(path_type=Path))
@click.option("--production", type=click.Path(exists=True, path_type=Path), default=PRODUCTION)
@click.option("--only", multiple=True, help="Kernels whose name holds this.")
@click.option("--minutes", type=float, default=float("inf"), help="Start no mutant after this time.")
@click.option("--timeout", type=float, default=120.0, help="Seconds for each mutant.")
def run(results, production, only, minutes, timeout):
    rows, end = read_rows(results), time.monotonic() + 60 * minutes

    def measure(row, target, edits):
        if rows.get(key_of(row), {}).get("verdict") not in VERDICTS[:2] and time.monotonic() < end:
            rows[key_of(row)] = row | verify_apart(apply_edits(target.module.text, edits), target, timeout)
            with results.open("a") as stream:
                stream.write(json.dumps(rows[key_of(row)]) + "\n")
        return rows.get(key_of(row))

    provable = []
    for path in sorted(production.glob("*/kernel.ptx")):
        if only and not any(part in path.parent.name for part in only):
            continue
        (target,) = targets_of(collect(path)[0])
        mutants = mutants_of(target)
        row = {"kernel": path.parent.name, "line": 0, "column": 0, "change": "none", "mutants": len(mutants)}
        if (original := measure(row, target, ())) and original["verdict"] == "proved":
            provable.append((original["seconds"], path.parent.name, target, mutants))
    for removals in (True, False):
        for _, name, target, mutants in sorted(provable, key=lambda entry: entry[:2]):
            for change in (change for change in mutants if (change.summary == REMOVED) == removals):
                anchor = change.parts[0].anchor
                row = {"kernel": name, "line": anchor.line, "column": anchor.column, "change": change.summary}
                measure(row | {"opcode": anchor.opcode}, target, change.edits)


@main.command()
@click.argument("results", type=click.Path(exists=True, path_type=Path))
def table(results):
    by_kernel = defaultdict(list)
    for row in read_rows(results).values():
        by_kernel[row["kernel"]].append(row)
    print(f"| kernel | mutants | run | {' | '.join(VERDICTS)} |\n|---|{'--:|' * (2 + len(VERDICTS))}")
    totals = Counter()
    for name, (original, *mutants) in sorted(by_kernel.items()):
        counts = Counter(row["verdict"] for row in mutants) + Counter(all=original["mutants"], run=len(mutants))
        totals += counts
        note = "" if original["verdict"] == "proved" else f" (itself `{original['verdict']}`)"
        print(f"| `{name}`{note} | {' | '.join(str(counts[key]) for key in ('all', 'run', *VERDICTS))} |")
    print(f"| total | {' | '.join(str(totals[key]) for key in ('all', 'run', *VERDICTS))} |\n")
    for name, (_, *mutants) in sorted(by_kernel.items()):
        for row in sorted(mutants, key=key_of):
            if row["verdict"] != "violated":
                print(name, row["line"], row["opcode"], row["change"], row["verdict"], *row["reasons"], sep=" | ")


if __name__ == "__main__":
    main()
