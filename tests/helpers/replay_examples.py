"""Counterexamples for the replay's tests, built without the verifier."""

from support import kernel_text, load

from fenceproof.replay import Counterexample
from fenceproof.results import Finding, Site, Step, Witness

PARAMS = ".param .u64 source, .param .u64 target"
SPEC = "[launch]\ngrid = [2, 1, 1]\n[params]\n0 = { buffer = 256 }\n1 = { buffer = 256 }"
BODY = """
ld.param.u64 %rd0, [source]; ld.param.u64 %rd1, [target];
mov.u32 %r0, %tid.x; mul.wide.u32 %rd2, %r0, 4; add.u64 %rd3, %rd0, %rd2; ld.global.u32 %r1, [%rd3];
mov.u32 %r2, tile; mad.lo.u32 %r3, %r0, 4, %r2;
st.shared.u32 [%r3], %r1;
FENCE
bar.sync 0;
setp.eq.u32 %p0, %r0, 0;
@%p0 cp.async.bulk.global.shared::cta.bulk_group [%rd1], [%r2], 256;
cp.async.bulk.commit_group;
cp.async.bulk.wait_group 0;
"""


def ptx(body=BODY, fence="", threads=64, params=PARAMS, **options):
    before = ".shared .align 128 .b8 tile[256]; .shared .align 8 .b64 bar;"
    return kernel_text(body.replace("FENCE", fence), threads=threads, params=params, before=before, **options)


def step(text, opcode, threads=(0,), cta=0, **fields):
    """Of the first instruction whose opcode starts so."""
    instruction = next(i for i in load(text)[1].instructions if i.opcode.startswith(opcode))
    return Step(Site(instruction.line, instruction.column), cta, tuple(threads), **fields)


def example(text, kind, *order, control=None, spec=SPEC, inputs=None, **witness):
    fields = {"grid": (2, 1, 1), "ctas": ((0, 0, 0), (1, 0, 0)), "order": order} | witness
    sites = tuple(each.site for each in order) or (Site(1),)
    finding = Finding(kind, "error", "a fault", sites, inputs=inputs or {}, witness=Witness(**fields))
    return Counterexample("k.ptx", "k", load(text, spec)[2], finding, text, control)


def unfenced_store(with_control=True, **options):
    text = ptx()
    control = ptx(fence="fence.proxy.async.shared::cta;") if with_control else None
    order = step(text, "cp.async.bulk.global", completion=True), step(text, "st.shared", [33])
    return example(text, "proxy-race", *order, control=control, **options)
