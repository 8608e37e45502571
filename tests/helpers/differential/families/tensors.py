"""Tensor copies and `wgmma`."""

from differential import statements as s
from differential.families import parts
from differential.families.parts import EMPTY, FULL
from differential.families.rings import ring
from differential.programs import STAGE, Program, Role

TILE = 2048  # the bytes of A; B is its first 256
_OWN = "mad.lo.u32 %a, %stage, %pitch, %buf; mad.lo.u32 %a, %tid_, 16, %a;"
_COMMIT = "cp.async.bulk.commit_group;"


def _small_box(dice):
    return s.tensor_map(dice.right(8, 4, 12)) if dice.flip(0.7) else s.tensor_map(8, dice.right(1, 2), swizzle=32)


def _moved_map(dice):
    """Thread 0 copies the map of the loads to global memory, and each thread uses that copy."""
    place, scope = dice.right(1024, 1040), dice.choice(("gpu", "sys", "cta"))
    words = (f"ld.param.u64 %g, [map0+{at}]; st.global.u64 [%sink+{place + at}], %g;" for at in range(0, 128, 8))
    release = dice.right(f"fence.proxy.tensormap::generic.release.{scope};", "fence.proxy.async;")
    acquire = f"fence.proxy.tensormap::generic.acquire.{scope} [%map0], 128;"
    copy = s.only("%zero", " ".join(words), release)
    return [f"add.u64 %map0, %sink, {place};", copy, s.CTA_BARRIER, dice.right(acquire, "fence.acq_rel.gpu;")]


def tensor_ring(dice):
    """A ring that tensor loads fill."""
    program = ring(dice, "tensor")
    program.family, program.pitch, program.tensor_map = "tensor ring", 128, _small_box(dice)
    program.setup[:0] = _moved_map(dice) if dice.flip(0.2) else []
    return program


def round_trip(dice):
    """One warp stores a box of a tensor, and the other loads it back."""
    done = f"cp.async.bulk.wait_group{dice.right('', '.read')} {dice.right(0, 1)};"
    out = s.tensor_store(column=dice.right(0, -4, 2), row=dice.right(0, -1))
    writer = Role(loop=[s.store(0), s.store(16), parts.proxy_fence(dice), out, _COMMIT, done, s.CTA_BARRIER])
    back = parts.announced(dice, [s.tensor_load(FULL, offset=128, row=dice.right(0, 1), number=1)], STAGE)
    reader = Role(loop=[s.CTA_BARRIER, *back, *parts.wait(dice, FULL, "lap", 1), s.load(128), parts.proxy_fence(dice)])
    setup, box = parts.setup(dice, {FULL: 1}), _small_box(dice)
    return Program("round trip", [writer, reader], setup, pitch=128, trips=dice.trips(3), tensor_map=box)


def _multiply(dice):
    start = f"mad.lo.u32 %a, %stage, %pitch, %buf; add.u32 %a, %a, {dice.right(0, 128, TILE)}; bfe.u32 %a, %a, 4, 14;"
    descriptor = f"{start} cvt.u64.u32 %g, %a; or.b64 %g, %g, {8 << 16 | 16 << 32};"
    operands = dice.choice(("%g, %g, 0, 1, 1, 0, 0", "{%pitch, %pitch, %pitch, %pitch}, %g, 0, 1, 1, 0"))
    product = f"wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%f0, %f1, %f2, %f3}}, {operands};"
    return ["wgmma.fence.sync.aligned;", f"{descriptor} {product}", "wgmma.commit_group.sync.aligned;"]


def _finish(depth):
    return f"wgmma.wait_group.sync.aligned {depth};"


def wgmma_ring(dice):
    """One lane fills a ring for a warpgroup, which may keep one product in flight."""
    stages, by_map = dice.choice((1, 2, 3)), dice.flip()
    lags = stages > 1 and dice.flip()
    copy = s.tensor_load(FULL) if by_map else s.bulk_load(FULL, 0, TILE)
    producer = Role(loop=[*parts.wait(dice, EMPTY, "not lap", 1), *parts.announced(dice, [copy], TILE)])
    guard, freed = dice.choice((("@%first ", 4), ("@%zero ", 1), ("", 128)))
    stage = f"add.u32 %b, %stage, {stages - dice.right(lags, not lags)}; rem.u32 %b, %b, {stages};"
    free = f"{stage} mad.lo.u32 %b, %b, 8, %bars; {guard}mbarrier.arrive.shared::cta.b64 _, [%b+{8 * EMPTY}];"
    reads = [s.load(0, per_lane=4), parts.proxy_fence(dice), "bar.sync 1, 128;"] * dice.flip(0.25)
    loop = [*parts.wait(dice, FULL, "lap", 32), *_multiply(dice), *reads, _finish(dice.right(int(lags), lags + 1))]
    loop.append(s.unless("setp.eq.u32 %p, %i, 0;", free) if lags else free)
    group = Role(32, loop=loop, after=[_finish(0)], copies=4)
    setup = parts.setup(dice, parts.ring_counts(dice, stages, 1, freed))
    box = s.tensor_map(64, 8) * by_map
    return Program(
        "wgmma ring", [group, producer], setup, stages=stages, pitch=TILE, trips=dice.trips(4), tensor_map=box
    )


def wgmma_alone(dice):
    """A warpgroup fills its own operands, by stores or `cp.async`."""
    stages, fill = dice.choice((1, 2)), [f"{_OWN} st.shared.v4.b32 [%a], {{%value, %value, %value, %i}};"]
    if dice.flip():
        copy = f"{_OWN} mad.wide.u32 %g, %tid_, 16, %source; cp.async.cg.shared.global [%a], [%g], 16;"
        fill = [copy, "cp.async.commit_group;", f"cp.async.wait_group {dice.right(0, 1)};"]
    publish = [parts.proxy_fence(dice), dice.right(s.CTA_BARRIER, s.WARP_BARRIER)][:: dice.choice((1, -1))]
    loop = [*fill, *publish, *_multiply(dice), _finish(dice.right(stages - 1, stages)), *[s.CTA_BARRIER] * dice.flip()]
    group = Role(32, loop=loop, after=[_finish(0)], copies=4)
    return Program("wgmma alone", [group], stages=stages, pitch=TILE, trips=dice.trips(4))
