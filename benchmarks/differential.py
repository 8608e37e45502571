"""Compares the fast engine, the exact engine and the interpreter on seeded random programs, or on saved FILES.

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

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "helpers"))

from differential.answers import Answer, faults, undecided
from differential.compare import JUDGES, ask_all, minimize
from differential.generator import FAMILIES, generate, long_loops
from differential.programs import Saved


def notes(answers):
    return "".join(f"# {judge}: {answer.detail} {answer.unconfirmed}\n" for judge, answer in answers.items())


def save(folder, seed, program, answers):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{seed}.ptx").write_text(program.ptx)
    (folder / f"{seed}.toml").write_text(notes(answers) + program.spec)


def recall(record):
    """The latest answer of each judge, by program."""
    recorded = defaultdict(dict)
    for key, answers in map(json.loads, record.read_text().splitlines() if record and record.exists() else ()):
        recorded[key] |= {judge: Answer(**fields) for judge, fields in answers.items()}
    return recorded


def programs(files, seeds, names, long):
    if files:
        return ((file.stem, Saved.read(file)) for file in files)
    families = [family for family in FAMILIES if family.__name__ in names] or FAMILIES
    return ((seed, long_loops(seed) if long else generate(seed, families)) for seed in seeds)


def print_table(title, rows):
    print(f"{title:28} programs  error  no error  undecided  sampled  ms of CPU each")
    for name, answers in sorted(rows.items()):
        counts, each = Counter(a.error for a in answers), 1000 * sum(a.seconds for a in answers) / len(answers)
        outcomes = f"{counts[True]:6} {counts[False]:9} {counts[None]:10} {sum(a.sampled for a in answers):8}"
        print(f"{name:28} {len(answers):8} {outcomes} {each:15.0f}")


@click.command(help=__doc__)
@click.argument("files", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--count", default=20_000, help="How many programs.")
@click.option("--first", default=0, help="The seed of the first.")
@click.option("--seconds", default=float("inf"), help="Stop after this long.")
@click.option("--family", "names", multiple=True, type=click.Choice([family.__name__ for family in FAMILIES]))
@click.option("--long", is_flag=True, help="Up to 1,000 tiles of up to 1,000 iterations.")
@click.option("--judge", "judges", multiple=True, type=click.Choice(JUDGES), default=JUDGES)
@click.option("--model", "model_name", default="default")
@click.option("--save", "folder", type=click.Path(path_type=Path), help="Write each disagreement here, minimized.")
@click.option("--record", type=click.Path(path_type=Path), help="Keep answers here. Other judges' are read from it.")
def main(files, count, first, seconds, names, long, judges, model_name, folder, record):
    recorded = recall(record)
    model, end = load_model(model_name), time.monotonic() + seconds
    ran, wrong, by_judge, by_family = 0, 0, defaultdict(list), defaultdict(list)
    for name, program in programs(files, range(first, first + count), names, long):
        if time.monotonic() > end:
            break
        key = f"{model.name} {name} {zlib.crc32((program.ptx + program.spec).encode())}"
        fresh = ask_all(program, model, judges)
        if record:
            with record.open("a") as file:
                print(json.dumps([key, {judge: asdict(answer) for judge, answer in fresh.items()}]), file=file)
        answers = recorded[key] | fresh
        ran += 1
        for judge, answer in answers.items():
            by_judge[judge].append(answer)
            by_family[f"{program.family}: {judge}"].append(answer)
        wrong += bool(faults(answers))
        if found := faults(answers) + undecided(answers):
            print(f"{name} ({program.family}): {'; '.join(found)}\n{notes(answers)}", flush=True)
            if folder and not files:
                small = minimize(program, model, list(answers))
                save(folder, name, small, ask_all(small, model, list(answers)))
    print_table("family", by_family)
    print_table("judge", by_judge)
    print(f"{ran} programs, model {model.name}: {wrong} disagreements")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
