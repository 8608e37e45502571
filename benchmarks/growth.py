"""How time grows with the size of a producer/consumer ring, beside the direct Z3 encoding. See docs/figures.md."""

import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import click
from timing import machine, table, verify

STAGE_BYTES = 2048
LINES_PER_READ = 20
TIMEOUT = 15


@dataclass(frozen=True)
class Ring:
    threads: int = 128
    stages: int = 4
    rings: int = 1
    lines: int = 100
    trips: int = 1 << 20  # the most; the kernel is verified for every count up to it


CURVES = {
    "threads": (32, 64, 128, 256, 512, 1024),
    "stages": (2, 4, 8, 16, 40),
    "rings": (1, 2, 5, 10, 20),
    "lines": (100, 2000, 5000, 10000, 20000),
    "trips": (4, 8, 1 << 10, 1 << 20, 1 << 30),
}

KERNEL = """\
.version 8.6
.target sm_90a
.address_size 64
.extern .shared .align 128 .b8 data[];
.visible .entry ring(.param .u64 source, .param .u64 result, .param .u32 trips)
.reqntid {threads}
{{
.reg .pred %p;
.reg .b32 %t, %n, %i, %stage<{rings}>, %parity<{rings}>, %slot, %before, %at, %full, %empty, %base, %mine;
.reg .b64 %source, %result;
.reg .f32 %x, %sum;
.shared .align 8 .b64 full[{slots}];
.shared .align 8 .b64 empty[{slots}];
ld.param.u64 %source, [source];
ld.param.u64 %result, [result];
ld.param.u32 %n, [trips];
cvta.to.global.u64 %source, %source;
cvta.to.global.u64 %result, %result;
mov.u32 %t, %tid.x;
mov.u32 %i, 0;
{cursors}
mov.f32 %sum, 0f00000000;
setp.ne.u32 %p, %t, 0;
@%p bra ready;
{inits}
fence.mbarrier_init.release.cluster;
ready:
bar.sync 0;
setp.ne.u32 %p, %t, 0;
@%p bra consume;
produce:
{fills}
add.u32 %i, %i, 1;
setp.lt.u32 %p, %i, %n;
@%p bra produce;
ret;
consume:
{reads}
add.u32 %i, %i, 1;
setp.lt.u32 %p, %i, %n;
@%p bra consume;
mad.wide.u32 %result, %t, 4, %result;
st.global.f32 [%result], %sum;
ret;
}}
"""
INIT = "mbarrier.init.shared.b64 [full+{offset}], 1;\nmbarrier.init.shared.b64 [empty+{offset}], {consumers};"
FILL = """\
{addresses}
xor.b32 %before, %parity{k}, 1;
wait_empty{k}:
mbarrier.try_wait.parity.shared.b64 %p, [%empty], %before;
@!%p bra wait_empty{k};
mbarrier.arrive.expect_tx.shared.b64 _, [%full], {size};
cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%at], [%source], {size}, [%full];
{advance}"""
READ = """\
{addresses}
wait_full{k}:
mbarrier.try_wait.parity.shared.b64 %p, [%full], %parity{k};
@!%p bra wait_full{k};
and.b32 %mine, %t, 255;
mad.lo.u32 %mine, %mine, 4, %at;
{work}
fence.proxy.async.shared::cta;
mbarrier.arrive.shared.b64 _, [%empty];
{advance}"""
ADDRESSES = """\
add.u32 %slot, %stage{k}, {first};
mov.u32 %base, data; mad.lo.u32 %at, %slot, {size}, %base;
mov.u32 %base, full; mad.lo.u32 %full, %slot, 8, %base;
mov.u32 %base, empty; mad.lo.u32 %empty, %slot, 8, %base;"""
ADVANCE = """\
add.u32 %stage{k}, %stage{k}, 1;
setp.eq.u32 %p, %stage{k}, {stages};
@%p xor.b32 %parity{k}, %parity{k}, 1;
selp.u32 %stage{k}, 0, %stage{k}, %p;"""
SPEC = """\
[launch]
grid = [1, 1, 1]
dynamic_shared = {shared}
[params]
0 = {{ buffer = {stage_bytes} }}
1 = {{ buffer = 4096 }}
2 = {{ min = 1, max = {trips} }}
"""


def for_each_ring(template, ring, work=""):
    def step(k):
        own = {"k": k, "size": STAGE_BYTES, "stages": ring.stages, "first": k * ring.stages}
        return template.format(addresses=ADDRESSES.format(**own), advance=ADVANCE.format(**own), work=work, **own)

    return "\n".join(map(step, range(ring.rings)))


def kernel_text(ring):
    """Thread 0 fills the stages, and all the others read them. The readers' loop is padded to `ring.lines`."""
    slots = ring.rings * ring.stages
    parts = {
        "threads": ring.threads,
        "rings": ring.rings,
        "slots": slots,
        "cursors": for_each_ring("mov.u32 %stage{k}, 0; mov.u32 %parity{k}, 0;", ring),
        "inits": "\n".join(INIT.format(offset=8 * slot, consumers=ring.threads - 1) for slot in range(slots)),
        "fills": for_each_ring(FILL, ring),
    }
    missing = ring.lines - KERNEL.format(reads=for_each_ring(READ, ring), **parts).count("\n") + 1
    work = [
        "fma.rn.f32 %sum, %sum, %x, %x;"
        if line % LINES_PER_READ
        else f"ld.shared.f32 %x, [%mine+{line // LINES_PER_READ % 256 * 4}];"
        for line in range(max(missing // ring.rings, 2))
    ]
    return KERNEL.format(reads=for_each_ring(READ, ring, "\n".join(work)), **parts)


def write(ring, folder):
    shared = ring.rings * ring.stages * STAGE_BYTES
    (folder / "spec.toml").write_text(SPEC.format(stage_bytes=STAGE_BYTES, trips=ring.trips, shared=shared))
    (folder / "ring.ptx").write_text(kernel_text(ring))
    return folder / "ring.ptx"


@cache  # every curve passes through the same ring
def time_ring(ring, folder, engine, timeout):
    run, kernel = verify(write(ring, folder), timeout, "--engine", engine)
    click.echo(f"{ring}, {engine}: {kernel['verdict']}, {run.seconds:.2f} s", err=True)
    return run, kernel


def exact_cells(rings, folder, timeout):
    cells = []
    for ring in rings:
        _, kernel = time_ring(ring, folder, "exact", timeout)
        if kernel["verdict"] == "unknown":
            cells.append(f"gave up after {kernel['seconds']:.1f}")
            break
        cells.append(f"{kernel['verdict']}, {kernel['seconds']:.2f}")
    return cells + ["not run"] * (len(rings) - len(cells))


def curve(name, folder, exact_timeout, sentryward):
    rings = [replace(Ring(), **{name: value}) for value in CURVES[name]]
    header = [name, "verdict", "engine, s", "wall, s", "peak, MiB", "states", "exact engine, s"]
    rows = []
    for ring, exact in zip(rings, exact_cells(rings, folder, exact_timeout), strict=True):
        run, kernel = time_ring(ring, folder, "fast", TIMEOUT)
        figures = (f"{kernel['seconds']:.2f}", f"{run.seconds:.2f}", f"{run.mebibytes:.0f}")
        rows.append([f"{getattr(ring, name):,}", kernel["verdict"], *figures, kernel["coverage"]["states"], exact])
    if sentryward and name == "trips":
        import peer

        header.append("SentryWard at that count alone, wall, s")
        answer = None
        for ring, row in zip(rings, rows, strict=True):
            if answer is None or answer.decided:
                answer = peer.ask(sentryward, write(ring, folder), exact_timeout, trips=ring.trips)
                row.append(answer)
            else:
                row.append("not run")
    return table(header, rows)


@click.command(help=__doc__)
@click.option("--only", type=click.Choice(list(CURVES)), help="Only this curve.")
@click.option("--exact-timeout", type=click.IntRange(1), default=3, help="Seconds for the exact engine and SentryWard.")
@click.option("--sentryward", type=click.Path(exists=True, dir_okay=False), help="Its command, to time it too.")
def main(only, exact_timeout, sentryward):
    with tempfile.TemporaryDirectory() as folder:
        tables = [curve(name, Path(folder), exact_timeout, sentryward) for name in ([only] if only else CURVES)]
    usual = ", ".join(f"{getattr(Ring(), name):,} {name}" for name in CURVES)
    note = f"Each table varies one of: {usual}. The limit for a comparison is {exact_timeout} s."
    click.echo("\n\n".join([*tables, f"{note}\nMeasured on: {machine()}."]))


if __name__ == "__main__":
    main()
