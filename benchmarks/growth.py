"""How time grows with the size of a producer/consumer ring, beside the direct Z3 encoding. See docs/figures.md."""

import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import click
from timing import machine, publish, table, update_option, verify

STAGE_BYTES = 2048
LINES_PER_READ = 20
TIMEOUT = 15


@dataclass(frozen=True)
class Ring:
    threads: int = 128
    stages: int = 4
    lines: int = 100
    trips: int = 1 << 20  # the most; the kernel is verified for every count up to it


CURVES = {
    "threads": (32, 64, 128, 256, 512, 1024),
    "stages": (2, 4, 8, 16),
    "lines": (100, 2000, 5000, 10000, 20000),
    "trips": (4, 8, 1 << 10, 1 << 20, 1 << 30),
}

KERNEL = """\
.version 8.6
.target sm_90a
.address_size 64
.visible .entry ring(.param .u64 source, .param .u64 result, .param .u32 trips)
.reqntid {threads}
{{
.reg .pred %p;
.reg .b32 %t, %n, %i, %stage, %parity, %before, %at, %full, %empty, %base, %mine;
.reg .b64 %source, %result;
.reg .f32 %x, %sum;
.shared .align 128 .b8 data[{ring_bytes}];
.shared .align 8 .b64 full[{stages}];
.shared .align 8 .b64 empty[{stages}];
ld.param.u64 %source, [source];
ld.param.u64 %result, [result];
ld.param.u32 %n, [trips];
cvta.to.global.u64 %source, %source;
cvta.to.global.u64 %result, %result;
mov.u32 %t, %tid.x;
mov.u32 %i, 0;
mov.u32 %stage, 0;
mov.u32 %parity, 0;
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
{addresses}
xor.b32 %before, %parity, 1;
wait_empty:
mbarrier.try_wait.parity.shared.b64 %p, [%empty], %before;
@!%p bra wait_empty;
mbarrier.arrive.expect_tx.shared.b64 _, [%full], {stage_bytes};
cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%at], [%source], {stage_bytes}, [%full];
{advance}
@%p bra produce;
ret;
consume:
{addresses}
wait_full:
mbarrier.try_wait.parity.shared.b64 %p, [%full], %parity;
@!%p bra wait_full;
and.b32 %mine, %t, 255;
mad.lo.u32 %mine, %mine, 4, %at;
{work}
fence.proxy.async.shared::cta;
mbarrier.arrive.shared.b64 _, [%empty];
{advance}
@%p bra consume;
mad.wide.u32 %result, %t, 4, %result;
st.global.f32 [%result], %sum;
ret;
}}
"""
INIT = "mbarrier.init.shared.b64 [full+{offset}], 1;\nmbarrier.init.shared.b64 [empty+{offset}], {consumers};"
ADDRESSES = f"""\
mov.u32 %base, data; mad.lo.u32 %at, %stage, {STAGE_BYTES}, %base;
mov.u32 %base, full; mad.lo.u32 %full, %stage, 8, %base;
mov.u32 %base, empty; mad.lo.u32 %empty, %stage, 8, %base;"""
ADVANCE = """\
add.u32 %stage, %stage, 1;
setp.eq.u32 %p, %stage, {stages};
@%p xor.b32 %parity, %parity, 1;
selp.u32 %stage, 0, %stage, %p;
add.u32 %i, %i, 1;
setp.lt.u32 %p, %i, %n;"""
SPEC = """\
[launch]
grid = [1, 1, 1]
[params]
0 = {{ buffer = {stage_bytes} }}
1 = {{ buffer = 4096 }}
2 = {{ min = 1, max = {trips} }}
"""


def kernel_text(ring):
    """Thread 0 fills the stages, and all the others read them. The readers' loop is padded to `ring.lines`."""
    parts = {
        "threads": ring.threads,
        "stages": ring.stages,
        "stage_bytes": STAGE_BYTES,
        "ring_bytes": ring.stages * STAGE_BYTES,
        "inits": "\n".join(INIT.format(offset=8 * stage, consumers=ring.threads - 1) for stage in range(ring.stages)),
        "addresses": ADDRESSES,
        "advance": ADVANCE.format(stages=ring.stages),
    }
    missing = ring.lines - KERNEL.format(work="", **parts).count("\n") + 1
    work = [
        "fma.rn.f32 %sum, %sum, %x, %x;"
        if line % LINES_PER_READ
        else f"ld.shared.f32 %x, [%mine+{line // LINES_PER_READ % 256 * 4}];"
        for line in range(max(missing, 2))
    ]
    return KERNEL.format(work="\n".join(work), **parts)


def write(ring, folder):
    (folder / "spec.toml").write_text(SPEC.format(stage_bytes=STAGE_BYTES, trips=ring.trips))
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
@update_option("growth")
def main(only, exact_timeout, sentryward, update):
    with tempfile.TemporaryDirectory() as folder:
        tables = [curve(name, Path(folder), exact_timeout, sentryward) for name in ([only] if only else CURVES)]
    usual = ", ".join(f"{getattr(Ring(), name):,} {name}" for name in CURVES)
    note = f"Each table varies one of: {usual}. The limit for a comparison is {exact_timeout} s."
    publish("\n\n".join([*tables, f"{note}\nMeasured on: {machine()}."]), update, "growth")


if __name__ == "__main__":
    main()
