"""The replay's own kernels, which run beside the user's."""

from __future__ import annotations

from fenceproof.replay import snippets
from fenceproof.replay.steering import Traffic

IDLE, RUNNING, DONE = 0, 1, 2  # of the user's kernel, in a word that the sentry watches
SENTRY_THREADS: dict[Traffic | None, int] = {None: 32, "shared stores": 512, "global stores": 512, "wgmma": 256}

# Counts the bytes in which two buffers differ, and keeps the complement of the first such offset.
COMPARE = """
.version 7.0
.target sm_70
.address_size 64
.visible .entry compare(.param .u64 actual, .param .u64 expected, .param .u64 size, .param .u64 result) {
    .reg .pred p; .reg .b32 a, b, c; .reg .b64 x, y, at, end, stride, wrong, first;
    mov.u32 a, %ctaid.x; mov.u32 b, %ntid.x; mov.u32 c, %tid.x; mad.lo.u32 a, a, b, c; mul.wide.u32 at, a, 4;
    mov.u32 a, %nctaid.x; mul.lo.u32 a, a, b; mul.wide.u32 stride, a, 4;
    ld.param.u64 end, [size]; mov.u64 wrong, 0; mov.u64 first, 0;
next:
    setp.ge.u64 p, at, end; @p bra done;
    ld.param.u64 x, [actual]; add.u64 x, x, at; ld.global.u32 a, [x];
    ld.param.u64 y, [expected]; add.u64 y, y, at; ld.global.u32 b, [y];
    xor.b32 a, a, b; setp.eq.u32 p, a, 0; @p bra same;
    and.b32 b, a, 0x7f7f7f7f; add.u32 b, b, 0x7f7f7f7f; or.b32 a, a, b; and.b32 a, a, 0x80808080;
    popc.b32 a, a; cvt.u64.u32 x, a; add.u64 wrong, wrong, x;
    not.b64 x, at; max.u64 first, first, x;
same:
    add.u64 at, at, stride; bra next;
done:
    setp.eq.u64 p, wrong, 0; @p ret;
    ld.param.u64 x, [result]; red.global.add.u64 [x], wrong; red.global.max.u64 [x+8], first;
    ret;
}
"""

# Lets the next launch start, and only after `pause` nanoseconds copies the inputs that it is meant to wait for.
EARLIER_LAUNCH = """
.version 7.8
.target sm_90
.address_size 64
.visible .entry earlier(.param .u64 target, .param .u64 source, .param .u64 spans, .param .u64 pause) {
    .reg .pred p; .reg .b32 a, b, c; .reg .b64 x, y, at, end, first, stride, span;
    griddepcontrol.launch_dependents;
    ld.param.u64 x, [pause]; mov.u64 end, %globaltimer; add.u64 end, end, x;
wait:
    nanosleep.u32 1000; mov.u64 x, %globaltimer; setp.lt.u64 p, x, end; @p bra wait;
    mov.u32 a, %ctaid.x; mov.u32 b, %ntid.x; mov.u32 c, %tid.x; mad.lo.u32 a, a, b, c; mul.wide.u32 first, a, 4;
    mov.u32 a, %nctaid.x; mul.lo.u32 a, a, b; mul.wide.u32 stride, a, 4;
    ld.param.u64 span, [spans];
next_span:
    ld.global.v2.u64 {at, end}, [span]; setp.eq.u64 p, end, 0; @p ret;
    add.u64 span, span, 16; add.u64 at, at, first;
next:
    setp.ge.u64 p, at, end; @p bra next_span;
    ld.param.u64 x, [source]; add.u64 x, x, at; ld.global.u32 a, [x];
    ld.param.u64 y, [target]; add.u64 y, y, at; st.global.u32 [y], a;
    add.u64 at, at, stride; bra next;
}
"""


def sentry(traffic: Traffic | None) -> str:
    """Runs as long as the user's kernel does, and makes traffic if asked to.

    The traffic stops after a sixteenth of `limit`, so that it cannot starve the kernel into what looks like a hang.
    Past `limit` nanoseconds it sets the record's flag and traps, which also ends threads that are stuck in a hardware
    barrier. If the kernel has not started by then, as under a tool that runs kernels one by one, it just leaves.
    """
    header = ".version 8.0\n.target sm_90a" if traffic == "wgmma" else ".version 7.0\n.target sm_70"
    work = snippets.traffic(traffic, 64) if traffic else "nanosleep.u32 2000;"
    # While the GPU serves another process the kernel does not run either, so a long gap counts as a short one.
    tick = (
        "ld.volatile.global.u32 seen, [x]; mov.u64 now, %globaltimer; sub.u64 step, now, last; mov.u64 last, now; "
        "min.u64 step, step, 10000000; add.u64 spent, spent, step;"
    )
    setup = ""
    if traffic == "wgmma":
        setup = snippets.declare_accumulators(snippets.ACCUMULATORS[traffic])
        wait = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        work = f"wgmma.fence.sync.aligned; {work} {wait} {snippets.USE_ACCUMULATORS}"
    return f"""{header}
.address_size 64
{snippets.declarations()}
.visible .entry sentry(.param .u64 state, .param .u64 limit) {{
    .reg .pred p, q; .reg .b32 seen, cta; .reg .b64 x, now, last, step, spent, end, calm;
    ld.param.u64 x, [state]; setp.eq.u64 p, x, 0; @p ret;
    ld.param.u64 end, [limit]; shr.u64 calm, end, 4; mov.u64 spent, 0; mov.u64 last, %globaltimer;
    mov.u32 cta, %ctaid.x;
    {setup}
busy:
    {work}
    {tick} setp.ge.u64 p, spent, calm; setp.eq.or.u32 p, seen, {DONE}, p;
    bar.red.or.pred q, 0, p; @!q bra busy;
    mov.u32 seen, %tid.x; or.b32 cta, cta, seen; setp.ne.u32 p, cta, 0; @p ret;
watch:
    {tick} setp.eq.u32 p, seen, {DONE}; @p ret;
    nanosleep.u32 2000; setp.lt.u64 p, spent, end; @p bra watch;
    setp.ne.u32 p, seen, {RUNNING}; @p ret;
    ld.const.u64 x, [{snippets.SETTINGS_NAME}+{snippets.Setting.RECORD.value}];
    st.volatile.global.u32 [x], 1; fence.sc.sys;
    trap;
}}
"""
