"""Producers and consumers on mbarriers."""

from differential import statements as s
from differential.families import parts
from differential.families.memory import clear
from differential.families.parts import EMPTY, FULL
from differential.programs import STAGE, Program, Role


def _fill(dice, how, lanes, can_gather):
    """What a producer does with a free stage, and how many arrivals that makes."""
    halves = [{"offset": 0, "per_lane": 16}] if lanes == 2 else [{"offset": 0}, {"offset": 16}]
    space = dice.choice(("shared::cta", "shared::cluster"))
    if how == "bulk":
        copies = [s.bulk_load(FULL, *part, space=space) for part in dice.choice(([(0, STAGE)], [(0, 16), (16, 16)]))]
        return parts.announced(dice, copies, STAGE), 1
    if how == "padded":
        # The copy goes over half of what the producer has stored.
        pad = [s.store(0), s.store(16), parts.proxy_fence(dice)]
        copy, place = parts.announced(dice, [s.bulk_load(FULL, 0, 16, space=space)], 16), dice.right(0, 1)
        return [*copy[:place], *pad, *copy[place:]], 1
    if how == "tensor":
        column = dice.right(dice.choice((0, 4, -4, 60)), 1, 2)
        copy = s.tensor_load(FULL, offset=dice.right(0, 64), column=column, space=space)
        return parts.announced(dice, [copy], STAGE), 1
    if how == "copy and arrive":
        copies = [s.copy(**half) for half in halves]
        if dice.flip():
            return [*copies, s.copies_arrive(FULL, dice.right(".noinc", ""))], lanes
        return [*copies, s.copies_arrive(FULL, dice.right("", ".noinc")), s.arrive(FULL)], lanes
    work = [s.store(**half) for half in halves]
    if how == "copy":
        done = f"cp.async.wait_group {dice.right(0, 1)};"
        work = [*(s.copy(**half) for half in halves), "cp.async.commit_group;", done]
    release, arrivals = parts.release(dice, FULL, lanes, can_gather)
    return [*work, *release], arrivals


def ring(dice, how=None, consumers=None):
    """A producer and one or two consumers on a ring of mbarriers."""
    how = how or dice.choice(("store", "store", "bulk", "bulk", "bulk", "padded", "copy", "copy and arrive"))
    one_warp, is_async = dice.flip(0.25), how in ("bulk", "padded", "tensor")
    producer = Role(1 if is_async else dice.choice((1, 1, 2)))
    consumers = [Role(lanes) for lanes in consumers or dice.choice(([1], [1], [2], [1, 1]))]
    fill, filled = _fill(dice, how, producer.lanes, not one_warp)
    producer.loop, freed = [*parts.wait(dice, EMPTY, "not lap", producer.lanes), *fill], 0
    for number, consumer in enumerate(consumers):
        work = [s.load(dice.choice((0, 16)), per_lane=4)]
        if consumer.lanes == 1 and dice.flip(0.25):
            done = f"cp.async.bulk.wait_group{dice.choice(('', '.read'))} {dice.right(0, 1)};"
            out = s.tensor_store(column=8 * number) if how == "tensor" else s.bulk_store(512 * number)
            work = [parts.proxy_fence(dice), out, "cp.async.bulk.commit_group;", done]
        elif is_async:
            work.append(parts.proxy_fence(dice))
        release, arrivals = parts.release(dice, EMPTY, consumer.lanes, not one_warp)
        consumer.loop, freed = [*parts.wait(dice, FULL, "lap", consumer.lanes), *work, *release], freed + arrivals
    threads, stages = producer.lanes + sum(c.lanes for c in consumers), dice.choice((1, 1, 2, 2, 3))
    setup = parts.setup(dice, parts.ring_counts(dice, stages, filled, freed))
    agents = threads + producer.lanes * (how == "copy and arrive")
    trips = dice.trips(max(1, 6 - agents))  # more agents have many more interleavings
    roles = [producer, *consumers]
    return Program("ring", roles, setup, stages=stages, trips=trips, one_warp=one_warp, divides=dice.flip(0.3))


def persistent(dice):
    """A ring that runs on through tiles. For each tile, the producer hands over a header on barriers of its own."""
    program, header = ring(dice, dice.choice(("store", "bulk", "copy")), [1]), {"staged": False}
    producer, consumer = program.roles
    full, empty = FULL + 3, EMPTY + 3
    write = [s.store(96, first=True, **header), s.arrive(full, first=True, **header)]
    give = [s.only("%first", *parts.wait(dice, empty, "not tile", 1, **header)), *write]
    take = [*parts.wait(dice, full, "tile", 1, **header), s.load(96, **header)]
    producer.enter, consumer.leave = give, [s.arrive(empty, **header)]
    if dice.flip():
        consumer.enter = take
    else:
        consumer.leave[:0] = take
    for role in program.roles:
        role.leave += dice.right([], ["mov.u32 %stage, 0;"], ["mov.u32 %lap, 0;"])
    program.setup[:0] = [s.init(full, 1), s.init(empty, 1)]
    program.family, program.trips, program.tiles = "persistent", dice.trips(2), (dice.choice((0, 2)), 2)
    program.ragged = dice.flip(0.3)
    return program


def early_tries(dice):
    """One lane waits for keys and then for values, with a parity of its own. More may hide behind a first try."""
    keys, values, lanes = FULL, FULL + 1, dice.choice((1, 2))
    producer = Role(loop=[s.wait(EMPTY, "not lap"), s.store(0), s.arrive(keys), s.store(16), s.arrive(values)])

    def test(index=keys, **more):
        return s.attempt(index, "phase", **more)

    alone = dice.choice(
        ("bar.warp.sync {};", "shfl.sync.idx.b32 %x, %i, 0, 31, {};", "vote.sync.any.pred %q, %first, {};")
    )
    failing = [alone.format(dice.right(1, -1))] if dice.flip() else parts.chores(dice)
    spin = s.until(test(), *failing) if dice.flip(0.6) else s.wait(keys, "phase")
    skipped = [*failing * dice.flip(0.3), spin]
    if dice.flip(0.2):
        skipped = [
            s.repeat([], f"{test(into='%q')} {test(values)} {dice.choice(('and', 'or'))}.pred %p, %p, %q;"),
            spin,
        ]
    stores = dice.flip(0.3)
    rest = [s.wait(values, "phase"), *[s.store(64)] * stores, s.FLIP]
    hidden = dice.right([], *([statement] for statement in rest), rest) or dice.right([], rest[:1], rest[-1:])
    rest = [statement for statement in rest if statement not in hidden]
    skipped = parts.early_try(dice, test, [*skipped, *hidden]) if dice.flip(0.7) or hidden else skipped
    meet = dice.choice((s.WARP_BARRIER, "bar.sync 1, 32;", "barrier.sync 1, 32;"))
    reads = [s.load(0), s.load(16), *[s.load(64)] * stores]
    consumer = Role(lanes, loop=[s.only("%first", *skipped, *rest), meet, *reads, meet, s.arrive(EMPTY, first=True)])
    setup = parts.setup(dice, {keys: 1, values: dice.right(1, 2), EMPTY: 1})
    return Program("early tries", [producer, consumer], setup, trips=dice.choice(((1, 2), (2, 2), (3, 3))))


def cluster(dice):
    """One CTA writes into its peer's shared memory and signals the peer's mbarrier."""

    def barrier(form):
        return f"barrier.cluster.arrive{form}; barrier.cluster.wait;"

    begin = dice.choice(
        ([barrier(dice.right("", ".relaxed"))], ["fence.mbarrier_init.release.cluster;", barrier(".relaxed")])
    )
    release = dice.right(".release.cluster", ".release.cta", ".relaxed.cluster")
    acquire = dice.right(".acquire.cluster", "", ".relaxed.cluster")
    write = s.on_peer("%buf", 1, "st.shared::cluster.u32 [%a], %value; add.u32 %value, %value, 1;")
    full = s.on_peer("%bars", 1, f"mbarrier.arrive{release}.shared::cluster.b64 _, [%a];")
    empty = s.on_peer(
        "%bars", 0, f"mbarrier.arrive{dice.choice(('', '.release.cluster'))}.shared::cluster.b64 _, [%a];"
    )
    sender = Role(
        1, loop=[s.wait(0, dice.right("not lap", "lap"), form=".acquire.cluster"), write, full], after=[barrier("")]
    )
    receiver = Role(1, loop=[s.wait(0, "lap", form=acquire), s.load(0), empty], after=[barrier("")])
    setup = [s.init(0, dice.right(1, 2)), *begin]
    return Program("cluster", [sender, receiver], setup, trips=dice.trips(3), ctas=2, cluster=2)


def soup(dice):
    """No protocol at all: a few operations on two mbarriers and two pieces of memory."""

    def statement():
        index, offset, fixed = dice.choice((0, 0, 1)), dice.choice((0, 16)), {"staged": False}
        parity = dice.choice((0, 0, 1))
        choices = (
            *[s.arrive(index, **fixed)] * 4,
            *[s.wait(index, parity, **fixed)] * 3,
            s.arrive(index, first=True, form=".expect_tx", count=16, **fixed),
            s.expect(index, 16, **fixed),
            s.bulk_load(index, 64 + offset, 16, source=16 * dice.randrange(32), **fixed),
            s.store(offset, first=True, **fixed),
            s.load(offset, **fixed),
            clear("shared", 0),
        )
        if dice.flip(0.1):
            return s.unless(s.attempt(index, parity, **fixed), statement(), s.wait(index, parity, **fixed))
        return dice.choice(choices)

    roles = [Role(1, [statement() for _ in range(dice.randint(1, 3))]) for _ in range(dice.choice((2, 2, 3)))]
    arrivals = str([role.before for role in roles]).count("mbarrier.arrive")
    fill = [s.store(offset, staged=False).replace("st.shared", "@%zero st.shared") for offset in (0, 16)]
    counts = {index: dice.randint(1, max(arrivals, 1)) for index in (0, 1)}
    return Program("soup", roles, [*fill, *parts.setup(dice, counts)], one_warp=dice.flip(0.4))
