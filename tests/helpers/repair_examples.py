"""Small kernels for the repair's tests. Each has slots, `<name>`, that a test fills or leaves empty."""

import re
import subprocess

from support import kernel_text, load

from fenceproof.model import load_model
from fenceproof.prove import verify_kernel

_START = """
ld.param.u64 %rd0, [source]; ld.param.u64 %rd1, [target]; ld.param.u32 %r9, [trips];
cvta.to.global.u64 %rd0, %rd0; cvta.to.global.u64 %rd1, %rd1;
mov.u32 %r0, %tid.x; setp.eq.u32 %p0, %r0, 0; mov.u32 %r8, 0;
mov.u32 %r1, tile; mad.lo.u32 %r2, %r0, 4, %r1; xor.b32 %r3, %r0, 32; mad.lo.u32 %r3, %r3, 4, %r1;
mul.wide.u32 %rd2, %r0, 4; add.u64 %rd3, %rd0, %rd2;
"""
SPEC = """
[launch]
grid = [{ctas}, 1, 1]
[params]
0 = {{ buffer = 256, fill = 0 }}
1 = {{ buffer = 256 }}
2 = {{ min = 1, max = 1000 }}
"""
LOOP = "add.u32 %r8, %r8, 1; setp.lt.u32 %p7, %r8, %r9; @%p7 bra top;"
WAIT = "w: mbarrier.try_wait.parity.shared::cta.b64 %p1, [bar], <parity>;\n<spin>"

EXCHANGE = """
st.shared.u32 [%r2], %r0;
<barrier>
ld.shared.u32 %r4, [%r3];
"""
STORE = """
st.shared.u32 [%r2], %r0;
<fence>
bar.sync 0;
@%p0 cp.async.bulk.global.shared::cta.bulk_group [%rd1], [%r1], 256;
cp.async.bulk.commit_group;
<wait>
bar.sync 0;
st.shared.u32 [%r2], 0;
cp.async.bulk.wait_group 0;
"""
STORE_IN_LOOP = f"""
st.shared.u32 [%r2], %r0;
bar.sync 0;
top:
@%p0 cp.async.bulk.global.shared::cta.bulk_group [%rd1], [%r1], 256;
cp.async.bulk.commit_group;
cp.async.bulk.wait_group 0;
{LOOP}
"""
COPY = """
cp.async.ca.shared.global [%r2], [%rd3], 4;
cp.async.commit_group;
cp.async.commit_group;
<wait>
bar.sync 0;
ld.shared.u32 %r4, [%r3];
cp.async.wait_all;
"""
LOAD = f"""
@%p0 mbarrier.init.shared::cta.b64 [bar], <count>;
<fence>
bar.sync 0;
<guard> mbarrier.arrive.expect_tx.shared::cta.b64 _, [bar], <bytes>;
@%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%r1], [%rd0], 256, [bar];
{WAIT}
ld.shared.u32 %r4, [%r3];
"""
RIGHT_LOAD = {
    "count": "1",
    "fence": "fence.mbarrier_init.release.cluster;",
    "guard": "@%p0",
    "bytes": "256",
    "parity": "0",
    "spin": "@!%p1 bra w;",
}
ROLES = """
setp.lt.u32 %p1, %r0, 32; @!%p1 bra consume;
st.shared.u32 [%r2], %r0;
ret;
consume:
.loc 1 7 1
ld.shared.u32 %r4, [%r3];
ld.shared.u32 %r5, [%r3];
.loc 1 8 1
add.u32 %r4, %r4, %r5; st.global.u32 [%rd3], %r4;
"""
STORES_AS_COPIES = """
@%p0 mbarrier.init.shared::cta.b64 [bar], 64;
bar.sync 0;
st.shared.u32 [%r2], %r0;
cp.async.mbarrier.arrive.noinc.shared::cta.b64 [bar];
w: mbarrier.try_wait.parity.shared::cta.b64 %p1, [bar], 0; @!%p1 bra w;
ld.shared.u32 %r4, [%r3];
"""
# With no trip, nothing fences the first store.
EMPTY_SEQUENCE = """
st.shared.u32 [%r2], 0;
bar.sync 0;
sub.u32 %r9, %r9, 1; setp.eq.u32 %p1, %r9, 0; @%p1 bra past;
top:
st.shared.u32 [%r2], %r8;
fence.proxy.async.shared::cta;
bar.sync 0;
add.u32 %r8, %r8, 1; setp.lt.u32 %p7, %r8, %r9; @%p7 bra top;
past:
@%p0 cp.async.bulk.global.shared::cta.bulk_group [%rd1], [%r1], 256;
cp.async.bulk.commit_group;
cp.async.bulk.wait_group 0;
"""
FLAG = """
@!%p0 ret;
mov.u32 %r4, %ctaid.x; setp.eq.u32 %p2, %r4, 0; @!%p2 bra read;
st.global.u32 [%rd1], 1;
<release>
st.relaxed.gpu.global.u32 [%rd0], 1;
ret;
read: ld.relaxed.gpu.global.u32 %r5, [%rd0]; setp.eq.u32 %p3, %r5, 0; @%p3 bra read;
<acquire>
ld.global.u32 %r6, [%rd1];
st.global.u32 [%rd1+4], %r6;
"""


def kernel(body, directives="", **slots):
    body = re.sub(r"<(\w+)>", lambda found: slots.get(found[1], ""), _START + body)
    params = ".param .u64 source, .param .u64 target, .param .u32 trips"
    before = ".shared .align 128 .b8 tile[256]; .shared .align 8 .b64 bar;"
    return kernel_text(body, threads=64, params=params, before=before, directives=directives)


def verified(text, ctas=1):
    """The arguments of `repair_kernel` and `with_redundant`."""
    module, inlined, launch = load(text, SPEC.format(ctas=ctas))
    return module, module.entries[0], launch, load_model(), verify_kernel(module, inlined, launch, load_model())


def assert_assembles(text, folder, target="sm_90a"):
    (folder / "k.ptx").write_text(text)
    done = subprocess.run(["ptxas", f"-arch={target}", "k.ptx"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
