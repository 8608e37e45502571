from dataclasses import replace

import pytest

from fenceproof.ptx.syntax import SourceLocation
from fenceproof.results import Action, Coverage, Finding, KernelResult, Reason, Role, Site, Step

SOURCE = """\
#include "copy.cuh"
__global__ void fold(const int* in) {
  if (t == 128) {
    wait(&empty[stage], parity);
    bulk_load(ring[stage], in, &full[stage]);
  } else {
\tacc += ring[stage][t];
    arrive(&empty[stage]);
  }
}
"""
PTX = """\
.visible .entry _Z4foldPKi()
{
    mbarrier.try_wait.parity.shared::cta.b64 %p1, [%r1], %r2;
    cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%r3], [%rd1], 1024, [%r4];
    ld.shared.u32 %r5, [%r6];
    @%p2 ld.shared.u32 %r7, [%r6+4];
    mbarrier.arrive.shared::cta.b64 _, [%r1];
}
"""
WAIT = Site(3, 4, SourceLocation("kernel.cu", 4, 5))
COPY = Site(4, 4, SourceLocation("copy.cuh", 70, 3, (SourceLocation("kernel.cu", 5, 5),)))
READ = Site(5, 4, SourceLocation("kernel.cu", 7, 2))
ARRIVE = Site(7, 4, SourceLocation("kernel.cu", 8, 5))
CONSUMERS = tuple(range(128))
HOSTILE = '\x1b[2J\r\n::error::x ##[error] </pre><script>alert("&")</script> ]]> {0} [a](1) %0A \u202e \x00 \udcff'


@pytest.fixture
def race(tmp_path, monkeypatch):
    """A ring stage that is released too early, with its source and PTX in the current folder."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernel.cu").write_text(SOURCE)
    (tmp_path / "bug.ptx").write_text(PTX)
    reads = replace(READ, label="threads 0-127 read them")
    finding = Finding(
        "proxy-race",
        "error",
        "a bulk load can overwrite `ring` before earlier reads of it are done",
        (replace(COPY, label="thread 128 writes bytes 0..1024 of `ring`"), reads, replace(reads, ptx_line=6)),
        notes=("`empty[0]` orders the reads before the copy, but no proxy fence lies between them",),
        inputs={"2": 4},
        schedule=(
            Step(replace(READ, label="reads bytes 0..4 of `ring`"), 0, (0,)),
            Step(replace(ARRIVE, label="arrive on `empty[0]`"), 0, CONSUMERS, barrier="empty[0]", phase=0),
            Step(replace(WAIT, label="passes its wait"), 0, (128,), 3, barrier="empty[0]", phase=0, after=(1,)),
            Step(replace(COPY, label="starts the copy"), 0, (128,), 3),
            Step(replace(COPY, label="writes `ring`"), 0, (128,), 3, completion=True, unit="bulk copy", after=(3,)),
        ),
        fix="fence the reads before the stage is released\nfence_async_shared();",
    )
    consumer = (
        Action(replace(READ, label="reads"), ("ring 0..512",)),
        Action(replace(READ, label="reads", ptx_line=6), ("ring 512..1024",)),
        Action(replace(ARRIVE, label="arrives on"), ("empty[0]",)),
    )
    producer = (Action(replace(COPY, label="writes"), ("ring 0..1024",), "bulk copy"),)
    roles = (Role("warps 0-3", consumer), Role("thread 128", producer))
    coverage = Coverage(roles, ("empty[0]: 128 arrivals",), ("ring",), 3)
    assumptions = ("pointer parameters do not overlap",)
    return KernelResult("bug.ptx", "_Z4foldPKi", "violated", 0.4, "default", assumptions, (finding,), (), coverage)


@pytest.fixture
def proof(race):
    return replace(race, verdict="proved", findings=())


@pytest.fixture
def undecided(race):
    reason = Reason("the box of a tensor map is not known", 4, "add this to the spec:\n[[tensor_map]]")
    return replace(race, verdict="unknown", findings=(), reasons=(reason,))


@pytest.fixture
def hostile(race, tmp_path):
    """Every text that a user's file can reach holds something that some format would obey."""
    (tmp_path / "kernel.cu").write_bytes(SOURCE.replace("in, ", "\x1b[2J</pre><script>, ").encode() + b"\xff")
    (finding,) = race.findings
    stranger = Site(5, 4, SourceLocation(HOSTILE + ".cu", 1), HOSTILE)
    steps = tuple(replace(s, site=replace(s.site, label=HOSTILE), barrier=HOSTILE) for s in finding.schedule)
    finding = replace(
        finding, message=HOSTILE, sites=(*finding.sites, stranger), notes=(HOSTILE,), fix=HOSTILE, schedule=steps
    )
    reasons = (Reason(HOSTILE, 4, HOSTILE),)
    return replace(race, name=HOSTILE, findings=(finding,), assumptions=(HOSTILE,), reasons=reasons)
