"""Times `fenceproof verify` on folders of kernels, beside `ptxas -O3` on the same files. See docs/figures.md."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import click
from timing import Run, machine, measure, middle, table, verify

SHARED = Path(__file__).resolve().parents[2] / "shared"
PTXAS_RUNS = 3
PTXAS = os.environ.get("PTXAS", "ptxas")  # Triton writes newer PTX than the toolkit reads
QUICK = 5  # seconds


@dataclass(frozen=True)
class Row:
    name: str
    lines: int
    run: Run
    kernel: dict
    ptxas: float | None

    @property
    def stages(self):
        """With the time outside the engine: start-up, imports, the outline of the file and the report."""
        stages = self.kernel["stage_seconds"]
        return {**stages, "rest": self.run.seconds - sum(stages.values())}

    @property
    def ratio(self):
        return self.run.seconds / self.ptxas if self.ptxas else None


def assemble(ptx, text):
    """Seconds, or None if ptxas is absent or refuses the file."""
    target = re.search(r"^\s*\.target\s+(sm_\w+)", text, re.MULTILINE)
    if not target or not shutil.which(PTXAS):
        return None
    run = middle(measure(PTXAS, "-O3", f"-arch={target[1]}", ptx, "-o", os.devnull) for _ in range(PTXAS_RUNS))
    return None if run.status else run.seconds


def time_kernel(ptx, timeout, repeat):
    run, kernel = verify(ptx, timeout, repeat=repeat)
    click.echo(f"{ptx.parent.name}: {kernel['verdict']}, {run.seconds:.2f} s", err=True)
    text = ptx.read_text(errors="replace")
    return Row(ptx.parent.name, text.count("\n"), run, kernel, assemble(ptx, text))


def number(value, digits=2):
    return "-" if value is None else f"{value:.{digits}f}"


def totals(rows, answers):
    header = ["kernel", "lines", "verdict", "wall, s", "peak, MiB", "`ptxas -O3`, s", "ratio"]
    cells = [
        [
            f"`{row.name}`",
            f"{row.lines:,}",
            row.kernel["verdict"],
            number(row.run.seconds),
            number(row.run.mebibytes, 0),
            number(row.ptxas),
            number(row.ratio, 1),
        ]
        for row in rows
    ]
    if answers:
        return table([*header, "SentryWard, s"], [[*row, answer] for row, answer in zip(cells, answers, strict=True)])
    return table(header, cells)


def stages(rows):
    names = sorted(dict.fromkeys(name for row in rows for name in row.stages), key=lambda name: name == "rest")
    cells = [[f"`{row.name}`", *(number(row.stages.get(name)) for name in names)] for row in rows]
    return table(["seconds by stage", *names], cells)


def summary(rows, answers):
    seconds = [row.run.seconds for row in rows]
    lines = [f"The median time is {median(seconds):.2f} s, and the longest {max(seconds):.2f} s."]
    lines.append(f"{sum(each < QUICK for each in seconds)} of {len(rows)} take under {QUICK} s.")
    if ratios := [row.ratio for row in rows if row.ratio]:
        release = re.search(r"V(\d[\d.]+)", measure(PTXAS, "--version").output)
        name = f"ptxas {release[1]}" if release else "ptxas"
        lines.append(f"The median ratio to {name} is {median(ratios):.1f}, over {len(ratios)} of {len(rows)} kernels.")
    else:
        lines.append("There is no ratio: `ptxas` is not on the PATH, or assembled none of the files.")
    if answers:
        lines.append(f"SentryWard decides {sum(answer.decided for answer in answers)} of {len(answers)}, at one size.")
    return "\n".join([*lines, f"Measured on: {machine()}."])


@click.command(help=__doc__)
@click.argument("folders", type=click.Path(path_type=Path), nargs=-1)
@click.option("--only", default="*", metavar="PATTERN", help="Only the kernels whose folder matches, as 'triton*'.")
@click.option("--repeat", type=click.IntRange(1), default=1, help="Runs of each kernel; the median one is shown.")
@click.option("--timeout", type=click.IntRange(1), default=120, help="Seconds for each run.")
@click.option("--peer-timeout", type=click.IntRange(1), default=15, help="Seconds for each run of SentryWard.")
@click.option("--sentryward", type=click.Path(exists=True, dir_okay=False), help="Its command, to time it too.")
def main(folders, **options):
    for folder in folders or (SHARED / "production", SHARED / "wild"):
        time_folder(folder, **options)


def time_folder(folder, only, repeat, timeout, peer_timeout, sentryward):
    if not folder.is_dir():
        raise click.UsageError(f"{folder} is absent. Give a folder with NAME/kernel.ptx and NAME/spec.toml in it.")
    files = [ptx for ptx in sorted(folder.glob("*/kernel.ptx")) if ptx.parent.match(only)]
    if not files:
        raise click.UsageError(f"{folder} has no {only}/kernel.ptx.")
    rows = [time_kernel(ptx, timeout, repeat) for ptx in files]
    answers = []
    if sentryward:
        # Only now, since it reads the kernels in this process, whose size a child's peak memory starts from.
        import peer

        answers = [peer.ask(sentryward, ptx, peer_timeout) for ptx in files]
    click.echo("\n\n".join([totals(rows, answers), stages(rows), summary(rows, answers)]))


if __name__ == "__main__":
    main()
