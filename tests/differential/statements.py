"""The statements that random programs are made of. `%stage` and `%lap` follow the loop; `%first` holds in lane 0."""

from differential.programs import STAGE

PROXY_FENCES = ("fence.proxy.async;", "fence.proxy.async.shared::cta;")
WARP_BARRIER = "bar.warp.sync 0xffffffff;"


def _barrier(index, staged):
    return f"mad.lo.u32 %b, %stage, {8 * staged}, %bars; add.u32 %b, %b, {8 * index};"


def _data(offset, per_lane=0, staged=True):
    stage = f"mad.lo.u32 %a, %stage, {STAGE * staged}, %buf;"
    return f"{stage} mad.lo.u32 %a, %lane, {per_lane}, %a; add.u32 %a, %a, {offset};"


def _global(base, offset, per_lane=0):
    lane = f"mad.wide.u32 %g, %lane, {per_lane}, %g; add.u64 %g, %g, {offset};"
    return f"mad.wide.u32 %g, %i, {STAGE}, {base}; {lane}"


def _guard(first):
    return "@%first " * first


def init(index, count):
    return f"@%zero mbarrier.init.shared::cta.b64 [bars+{8 * index}], {count};"


def arrive(index, *, first=False, staged=True, form="", count=None):
    amount = f", {count}" if count else ""
    return f"{_barrier(index, staged)} {_guard(first)}mbarrier.arrive{form}.shared::cta.b64 _, [%b]{amount};"


def expect(index, size, *, staged=True):
    return f"{_barrier(index, staged)} @%first mbarrier.expect_tx.shared::cta.b64 [%b], {size};"


def wait(index, parity, *, staged=True, form="", peek=False, spin=True):
    """`parity` is 0, 1, "lap" or "not lap"."""
    value = {"lap": "mov.u32 %y, %lap;", "not lap": "xor.b32 %y, %lap, 1;"}.get(parity, f"mov.u32 %y, {parity};")
    attempt = f"mbarrier.try_wait.parity{form}.shared::cta.b64 %p, [%b], %y;"
    early = f"{attempt} @%p bra passed;" * peek
    return f"{{ {_barrier(index, staged)} {value} {early} again: {attempt} {'@!%p bra again;' * spin} passed: }}"


def store(offset, *, per_lane=0, first=False, staged=True):
    """16 bytes, with a value that no other store has."""
    write = f"{_guard(first)}st.shared.v4.b32 [%a], {{%value, %value, %value, %value}};"
    return f"{_data(offset, per_lane, staged)} {write} add.u32 %value, %value, 1;"


def load(offset, *, per_lane=0, staged=True):
    return f"{_data(offset, per_lane, staged)} ld.shared.u32 %x, [%a]; add.u32 %sum, %sum, %x;"


def bulk_load(index, offset, size, *, space="shared::cta", staged=True, source=0):
    copy = f"cp.async.bulk.{space}.global.mbarrier::complete_tx::bytes [%a], [%g], {size}, [%b];"
    return f"{_barrier(index, staged)} {_data(offset, 0, staged)} {_global('%source', source + offset)} @%first {copy}"


def bulk_store(target):
    copy = f"cp.async.bulk.global.shared::cta.bulk_group [%g], [%a], {STAGE};"
    return f"{_data(0)} {_global('%sink', target)} @%first {copy}"


def copy(offset, *, per_lane=0, source=0, ahead=None):
    """`ahead` is the number of stages: the copy then fills the next stage."""
    data = _data(offset, per_lane)
    if ahead:
        data = f"add.u32 %y, %stage, 1; rem.u32 %y, %y, {ahead}; " + data.replace("%stage", "%y")
    return f"{data} {_global('%source', source + offset, per_lane)} cp.async.cg.shared.global [%a], [%g], 16;"


def copies_arrive(index, form):
    return f"{_barrier(index, True)} cp.async.mbarrier.arrive{form}.shared::cta.b64 [%b];"


def on_peer(address, rank, action):
    return f"mapa.shared::cluster.u32 %a, {address}, {rank}; {action}"


def spin_until(read, value):
    return f"{{ again: {read} setp.ne.u32 %p, %y, {value}; @%p bra again; }}"
