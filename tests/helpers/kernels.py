"""Pieces of PTX from which the tests of both engines put small kernels together: `import kernels`.

Every kernel has %tid_, %cta and %n (parameter 2); %data and %bars in shared memory, with %mine = %data + 4 * tid;
and %buffer and %flags in global memory, with %own = %buffer + 4 * tid. The flags start at 0.
"""

import itertools
import time
from functools import partial
from importlib import import_module

import support

from fenceproof.model import load_model
from fenceproof.reductions import Reduction

ENGINES = {"fast": "fenceproof.prove", "exact": "fenceproof.oracles.exact"}
PARAMS = ".param .u64 buffer, .param .u64 flags, .param .u32 n, .param .u64 map"
PRELUDE = """
.reg .b32 %tid_, %cta, %n, %data, %bars, %mine, %x, %y, %i, %j;
.reg .b64 %buffer, %flags, %own, %token; .reg .pred %ok;
.shared .align 1024 .b8 data[8192]; .shared .align 8 .b64 bars[4];
ld.param.u64 %buffer, [buffer]; ld.param.u64 %flags, [flags]; ld.param.u32 %n, [n]; ld.param.u64 %rd20, [map];
cvta.to.global.u64 %buffer, %buffer; cvta.to.global.u64 %flags, %flags;
mov.u32 %tid_, %tid.x; mov.u32 %cta, %ctaid.x; mov.u32 %data, data; mov.u32 %bars, bars;
mad.lo.u32 %mine, %tid_, 4, %data; mad.wide.u32 %own, %tid_, 4, %buffer; mov.u32 %x, 0; mov.u32 %y, 0;
"""
SYNC = "bar.sync 0;"
SYNC_WARP = "bar.warp.sync -1;"
SYNC_CLUSTER = "barrier.cluster.arrive; barrier.cluster.wait;"
PROXY_FENCE = "fence.proxy.async;"
INIT_FENCE = "fence.mbarrier_init.release.cluster;"
_labels = itertools.count()


def lines(*parts):
    return "\n".join(parts)


def when(register, relation, value, *body):
    label = f"skip{next(_labels)}"
    return lines(f"setp.{relation}.u32 %ok, {register}, {value}; @!%ok bra {label};", *body, f"{label}:")


def thread(number, *body):
    return when("%tid_", "eq", number, *body)


def cta(number, *body):
    return when("%cta", "eq", number, *body)


def repeat(count, *body, counter="%i"):
    label = f"loop{next(_labels)}"
    test = f"mov.u32 {counter}, 0; {label}: setp.ge.u32 %ok, {counter}, {count}; @%ok bra {label}_end;"
    return lines(test, *body, f"add.u32 {counter}, {counter}, 1; bra {label}; {label}_end:")


def spin(poll, relation="eq", value=0):
    """Repeats `poll`, which writes %x, while the relation holds."""
    label = f"spin{next(_labels)}"
    return f"{label}: {poll} setp.{relation}.u32 %ok, %x, {value}; @%ok bra {label};"


def init(barrier, count):
    return f"mbarrier.init.shared.b64 [%bars+{8 * barrier}], {count};"


def set_up(*counts, sync=SYNC):
    return lines(thread(0, *(init(barrier, count) for barrier, count in enumerate(counts)), INIT_FENCE), sync)


def arrive(barrier, modifiers=""):
    return f"mbarrier.arrive{modifiers}.shared.b64 _, [%bars+{8 * barrier}];"


def expect(barrier, size):
    return f"mbarrier.arrive.expect_tx.shared.b64 _, [%bars+{8 * barrier}], {size};"


def wait(barrier, parity=0, modifiers=""):
    label = f"wait{next(_labels)}"
    test = f"mbarrier.try_wait.parity{modifiers}.shared.b64 %ok, [%bars+{8 * barrier}], {parity};"
    return f"{label}: {test} @!%ok bra {label};"


def bulk_load(barrier=0, size=128, offset=0, space="cluster"):
    opcode = f"cp.async.bulk.shared::{space}.global.mbarrier::complete_tx::bytes"
    return f"{opcode} [%data+{offset}], [%buffer], {size}, [%bars+{8 * barrier}];"


def bulk_store(size=128):
    return f"cp.async.bulk.global.shared::cta.bulk_group [%buffer], [%data], {size}; cp.async.bulk.commit_group;"


def load(body, threads=32, grid=1, cluster=1, n=(0, 3), spec="", target="sm_90a"):
    """`grid` is None for any grid."""
    launch = f"cluster = [{cluster}, 1, 1]\n" + (f"grid = [{max(grid, cluster)}, 1, 1]\n" if grid else "")
    values = f"0 = {{ buffer = 8192 }}\n1 = {{ buffer = 256, fill = 0 }}\n2 = {{ min = {n[0]}, max = {n[1]} }}\n"
    text = support.kernel_text(PRELUDE + body, threads=threads, params=PARAMS, target=target)
    return support.load(text, f"{spec}\n[launch]\n{launch}[params]\n{values}")


def verify(engine, body, model="default", emit_smt=None, without=(), seconds=60, **launch):
    verify_kernel = import_module(ENGINES[engine]).verify_kernel
    if without:
        verify_kernel = partial(verify_kernel, without=frozenset(without))
    return verify_kernel(
        *load(body, **launch), load_model(model), deadline=time.monotonic() + seconds, emit_smt=emit_smt
    )


def outcome(result):
    """The kinds of the errors, else the verdict with the kinds of the warnings, as in "proved, data-race"."""
    errors = sorted({finding.kind for finding in result.findings if finding.severity == "error"})
    if errors:
        return ", ".join(errors)
    if result.verdict == "unknown":
        return f"unknown: {result.reasons[0].cause}"
    return ", ".join([result.verdict, *sorted({finding.kind for finding in result.findings})])


def without_tries(*parts, **launch):
    """The outcome of the proof alone, since a concrete run may find a fault that it misses."""
    return outcome(verify("fast", lines(*parts), without=[Reduction.TRIES], **launch))


def check(engine, body, launch, expected, may_be_unknown=False):
    """`expected` may give two fair names for one fault, as in "data-race or scope-race"."""
    answer = outcome(verify(engine, body, **launch))
    assert answer in expected.split(" or ") or (may_be_unknown and answer.startswith("unknown")), answer


def descriptor(offset=0, blackwell=False):
    """Puts in %rd9 the descriptor of an unswizzled operand in `data`, which has 256 bytes for every 8 rows."""
    fields = 8 << 16 | 16 << 32 | blackwell << 46
    return f"add.u32 %r9, %data, {offset}; bfe.u32 %r9, %r9, 4, 14; cvt.u64.u32 %rd9, %r9; or.b64 %rd9, %rd9, {fields};"


def wgmma(operand="%rd9", offset=0):
    """Reads 2048 bytes, or 256 if A is in registers."""
    flags = "1, 1, 1, 0, 0" if operand == "%rd9" else "1, 1, 1, 0"
    multiply = f"wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%f0, %f1, %f2, %f3}}, {operand}, %rd9, {flags};"
    return lines(descriptor(offset), "wgmma.fence.sync.aligned;", multiply, "wgmma.commit_group.sync.aligned;")


def fill(size, threads, offset=0):
    return lines(*(f"st.shared.u32 [%mine+{offset + start}], %tid_;" for start in range(0, size, 4 * threads)))


BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
COMMIT = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%bars];"
MMA = lines(
    descriptor(blackwell=True),
    f"mov.u32 %r8, {1 << 4 | 1 << 17 | 8 << 24}; setp.ne.u32 %p8, %n, %n;",
    "tcgen05.mma.cta_group::1.kind::f16 [%r20], %rd9, %rd9, %r8, %p8;",
)
BLACKWELL = {"threads": 32, "target": "sm_100a"}


def with_tensor_memory(*body):
    """%r20 is the address of 32 columns. The slot is at byte 4096 of `data`."""
    allocate = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%data+4096], 32;"
    free = "tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r20, 32;"
    start = lines(when("%tid_", "lt", 32, allocate), set_up(1, 1), "ld.shared.u32 %r20, [%data+4096];")
    return lines(start, *body, BEFORE, SYNC, AFTER, when("%tid_", "lt", 32, free))
