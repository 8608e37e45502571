"""The statements that random programs are made of. `%stage` and `%lap` follow the loop; `%first` holds in lane 0."""

from differential.programs import STAGE, Nest

PROXY_FENCES = ("fence.proxy.async;", "fence.proxy.async.shared::cta;")
WARP_BARRIER = "bar.warp.sync 0xffffffff;"
CTA_BARRIER = "bar.sync 0;"
FLIP = "xor.b32 %phase, %phase, 1;"
PARITIES = {
    "lap": "mov.u32 %y, %lap;",
    "not lap": "xor.b32 %y, %lap, 1;",
    "phase": "mov.u32 %y, %phase;",
    "tile": "and.b32 %y, %tile, 1;",
    "not tile": "not.b32 %y, %tile; and.b32 %y, %y, 1;",
}
_NOTE = "mov.u32 %a, notes; mad.lo.u32 %a, %tid_, 4, %a;"
# Work that disturbs no other thread, however often it runs.
CHORES = (
    "nanosleep.u32 20;",
    "fence.acq_rel.cta;",
    f"{_NOTE} st.shared.u32 [%a], 1;",
    f"{_NOTE} st.volatile.shared.u32 [%a], %i;",
    "ld.global.u32 %x, [%source];",
)


def _barrier(index, staged):
    return f"mad.lo.u32 %b, %stage, {8 * staged}, %bars; add.u32 %b, %b, {8 * index};"


def _data(offset, per_lane=0, staged=True):
    stage = "mad.lo.u32 %a, %stage, %pitch, %buf;" if staged else "mov.u32 %a, %buf;"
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


def attempt(index, parity, *, staged=True, form="", into="%p", verb="try_wait"):
    """`parity` is 0, 1 or a key of `PARITIES`."""
    value = PARITIES.get(parity, f"mov.u32 %y, {parity};")
    return f"{_barrier(index, staged)} {value} mbarrier.{verb}.parity{form}.shared::cta.b64 {into}, [%b], %y;"


def wait(index, parity, **options):
    return f"{{ again: {attempt(index, parity, **options)} @!%p bra again; }}"


def until(test, *work):
    """`test` sets %p. The work runs each time that it fails."""
    return Nest(f"again: {test} @%p bra passed;", list(work), "bra again; passed:")


def repeat(body, test):
    """Runs `body` until `test` sets %p."""
    return Nest("again:", body, f"{test} @!%p bra again;")


def unless(test, *body, predicate="%p"):
    return Nest(f"{test} @{predicate} bra skip;", list(body), "skip:")


def only(predicate, *body):
    return unless("", *body, predicate=f"!{predicate}")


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


def _box(number, column, row):
    return f"add.u32 %y, %i, {row}; mov.u32 %x, {column};", f"[%map{number}, {{%x, %y}}]"


def tensor_load(index, *, offset=0, column=0, row=0, space="shared::cta", number=0):
    """The box at row `%i + row`."""
    place, box = _box(number, column, row)
    copy = f"cp.async.bulk.tensor.2d.{space}.global.mbarrier::complete_tx::bytes [%a], {box}, [%b];"
    return f"{_barrier(index, True)} {_data(offset)} {place} @%first {copy}"


def tensor_store(*, column=0, row=0):
    place, box = _box(1, column, row)
    return f"{_data(0)} {place} @%first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group {box}, [%a];"


def tensor_map(columns, rows=1, swizzle=0):
    return f"box = [{columns}, {rows}]\nelement_bytes = 4\nswizzle = {swizzle}\nshape = [64, 64]"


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
