"""Cross-examines the proofs of the kernels in ../shared, and of their mutants that lack one barrier or one wait.

    python benchmarks/cross_examine.py [--only PATTERN] [--runs N] [--mutants N]

Exits 1 if the interpreter finds an error in a kernel that is proved.
"""

import random
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import click

from fenceproof.errors import InputError, Undecided
from fenceproof.inputs import collect, targets_of
from fenceproof.model import load_model
from fenceproof.prove import verify_kernel
from fenceproof.ptx import kernel_of, parse
from fenceproof.repair import opcodes
from fenceproof.repair.edits import apply_edits
from fenceproof.repair.weaken import REMOVED
from fenceproof.run.pool import Pool, Task

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "helpers"))

from cross_examination import examine
from mutation import MEGABYTES, Violated, mutants_of, stop_at_error

SHARED = Path(__file__).resolve().parents[2] / "shared"
KERNELS = ("cases/*/fixed.ptx", "cases/*/bug.ptx", "production/*/kernel.ptx", "wild/*/kernel.ptx")


def removals(target):
    for change in mutants_of(target):
        anchor = change.parts[0].anchor
        if change.summary == REMOVED and not opcodes.FENCE.match(anchor.opcode):
            yield f"without line {anchor.line}", apply_edits(target.module.text, change.edits)


def judge(target, text, options):
    """What the interpreter says of a kernel, or None if that is not proved."""
    module, model = parse(text, "k.ptx"), load_model()
    kernel = kernel_of(module, next(entry for entry in module.entries if entry.name == target.entry.name))
    deadline = time.monotonic() + options["timeout"]
    try:
        result = verify_kernel(module, kernel, target.launch, model, deadline=deadline, on_partial=stop_at_error)
    except Violated:
        return None
    if result.verdict != "proved":
        return None
    seeds = random.Random(options["seed"]).sample(range(1 << 30), options["runs"])
    maps = result.coverage.tensor_maps
    return examine(kernel, target.launch, model, maps, seeds, options["seconds"], result.assumptions)


def work(path, options, send):
    try:
        targets = targets_of(collect(path)[0])
    except (InputError, Undecided):
        return
    for target in targets:
        send(("kernels", str(path), original := judge(target, target.module.text, options)))
        for _, (name, text) in zip(range(options["mutants"] if original else 0), removals(target), strict=False):
            send(("mutants", f"{path} {name}", judge(target, text, options)))


@click.command(help=__doc__)
@click.option("--only", default="*", help="A pattern of paths under ../shared.")
@click.option("--runs", default=8, help="For each proof.")
@click.option("--seconds", default=5.0, help="For each run.")
@click.option("--mutants", default=1000, help="The most for each kernel, drawn at random.")
@click.option("--timeout", default=30.0, help="Seconds for each proof.")
@click.option("--seed", default=0)
@click.option("--jobs", default=1)
def main(only, jobs, **options):
    totals, pool = {"kernels": Counter(), "mutants": Counter()}, Pool(jobs)

    def note(message):
        group, name, examined = message
        totals[group].update(verified=1, proved=int(examined is not None))
        if examined:
            runs = {"finished": examined.finished, "outside": examined.outside, "cut": examined.cut}
            totals[group].update(runs, wrong=int(bool(examined.errors)))
            for error in examined.errors or ["no run came to its end"] * (not examined.finished):
                print(f"{name}: {error}", flush=True)

    def ended(path, ending, seconds):
        if ending.how != "done":
            print(f"{path}: {ending.how} {ending.detail}", flush=True)

    for path in (path for kind in KERNELS for path in sorted(SHARED.glob(kind)) if path.match(only)):
        pool.waiting.append(Task(partial(work, path, options), note, partial(ended, path), 3600, MEGABYTES))
    pool.run(lambda: None)
    for group, counts in totals.items():
        print(f"{group}: {', '.join(f'{count} {name}' for name, count in counts.items())}")
    sys.exit(any(counts["wrong"] for counts in totals.values()))


if __name__ == "__main__":
    main()
