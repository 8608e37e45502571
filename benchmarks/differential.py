"""Compares the fast engine, the exact engine and exhaustive interleaving on seeded random programs.

python benchmarks/differential.py --count 20000 --save /tmp/disagreements
"""

import json
import sys
import time
import zlib
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path

import click

from fenceproof.model import load_model

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from differential.compare import JUDGES, Answer, ask, faults, minimize
from differential.generator import generate


def save(folder, seed, program, answers):
    folder.mkdir(parents=True, exist_ok=True)
    notes = "".join(f"# {judge}: {answer.detail} {answer.unconfirmed}\n" for judge, answer in answers.items())
    (folder / f"{seed}.ptx").write_text(program.ptx)
    (folder / f"{seed}.toml").write_text(notes + program.spec)


def recall(record):
    """The latest answer of each judge, by program."""
    recorded = defaultdict(dict)
    for key, answers in map(json.loads, record.read_text().splitlines() if record and record.exists() else ()):
        recorded[key] |= {judge: Answer(**fields) for judge, fields in answers.items()}
    return recorded


@click.command(help=__doc__)
@click.option("--count", default=20_000, help="How many programs.")
@click.option("--first", default=0, help="The seed of the first.")
@click.option("--seconds", default=float("inf"), help="Stop after this long.")
@click.option("--judge", "judges", multiple=True, type=click.Choice(JUDGES), default=JUDGES)
@click.option("--model", "model_name", default="default")
@click.option("--save", "folder", type=click.Path(path_type=Path), help="Write each disagreement here, minimized.")
@click.option("--record", type=click.Path(path_type=Path), help="Keep answers here. Other judges' are read from it.")
def main(count, first, seconds, judges, model_name, folder, record):
    recorded = recall(record)
    model, end = load_model(model_name), time.monotonic() + seconds
    ran, wrong, outcomes, spent = 0, 0, Counter(), Counter()
    for seed in range(first, first + count):
        if time.monotonic() > end:
            break
        program = generate(seed)
        key = f"{model.name} {seed} {zlib.crc32((program.ptx + program.spec).encode())}"
        fresh = {judge: ask(judge, program, model) for judge in judges}
        if record:
            with record.open("a") as file:
                print(json.dumps([key, {judge: asdict(answer) for judge, answer in fresh.items()}]), file=file)
        answers = recorded[key] | fresh
        ran += 1
        for judge, answer in answers.items():
            outcomes[judge, answer.error] += 1
            spent[judge] += answer.seconds
            if answer.error is None:
                print(f"seed {seed} ({program.family}): {judge} is undecided: {answer.detail}", flush=True)
        if found := faults(answers):
            wrong += 1
            print(f"seed {seed} ({program.family}): {'; '.join(found)}", flush=True)
            if folder:
                small = minimize(program, model, list(answers))
                save(folder, seed, small, {judge: ask(judge, small, model) for judge in answers})
    print(f"{ran} programs from seed {first}, model {model.name}: {wrong} disagreements")
    for judge in spent:
        error, fine, undecided = (outcomes[judge, outcome] for outcome in (True, False, None))
        each = 1000 * spent[judge] / (error + fine + undecided)
        print(f"{judge:13} {error} with an error, {fine} correct, {undecided} undecided; {each:.0f} ms of CPU each")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
