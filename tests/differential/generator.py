"""Seeded random programs. Each starts as a correct protocol; most then get a change or two, which may be harmless."""

from itertools import pairwise
from random import Random

from differential import statements as s
from differential.programs import STAGE, Program, Role

FULL, EMPTY = 0, 4  # the first mbarrier of each kind
CHANGED = 0.68  # the share of programs that get a change, chosen so that about half stay correct


class Dice(Random):
    """`right` gives its first argument, except at the calls whose numbers are in `faults`."""

    def __init__(self, seed, faults=()):
        super().__init__(seed)
        self.faults, self.calls = faults, 0

    def right(self, correct, *wrong):
        other, self.calls = self.choice(wrong), self.calls + 1
        return other if self.calls - 1 in self.faults else correct

    def flip(self, chance=0.5):
        return self.random() < chance

    def trips(self, most):
        top = self.randint(1, most)
        return (self.randint(0, 1), top) if top <= 3 and self.flip(0.3) else (top, top)


def _setup(dice, counts):
    inits = [s.init(index, count) for index, count in counts.items()]
    return [*inits, dice.choice(("fence.mbarrier_init.release.cluster;", *s.PROXY_FENCES)), "bar.sync 0;"]


def _proxy_fence(dice):
    return dice.right(dice.choice(s.PROXY_FENCES), "fence.proxy.async.global;", "fence.acq_rel.cta;")


def _wait(dice, index, parity, lanes):
    wrong = [other for other in ("lap", "not lap", 0, 1) if other != parity]
    spin, peek = dice.right(True, False), dice.flip(0.2) and lanes == 1
    if dice.flip(0.12):
        relaxed = s.wait(index, dice.right(parity, *wrong), form=".relaxed.cta", spin=spin)
        return [relaxed, "fence.acq_rel.cta;"]
    return [s.wait(index, dice.right(parity, *wrong), form=dice.right("", ".relaxed.cta"), peek=peek, spin=spin)]


def _release(dice, index, lanes, can_gather):
    """The statements, and how many arrivals they make."""
    if lanes == 2 and can_gather and dice.flip():
        return [s.WARP_BARRIER, s.arrive(index, first=dice.right(True, False))], 1
    if dice.flip(0.12):
        return ["fence.acq_rel.cta;", s.arrive(index, form=".relaxed.cta")], lanes
    count = dice.choice((None, None, 2))
    return [s.arrive(index, form=dice.right("", ".relaxed.cta"), count=count)], lanes * (count or 1)


def _fill(dice, how, lanes, can_gather):
    """What a producer does with a free stage, and how many arrivals that makes."""
    halves = [{"offset": 0, "per_lane": 16}] if lanes == 2 else [{"offset": 0}, {"offset": 16}]
    if how == "bulk":
        space, size = dice.choice(("shared::cta", "shared::cluster")), dice.right(STAGE, 16, 48)
        copies = [s.bulk_load(FULL, *part, space=space) for part in dice.choice(([(0, STAGE)], [(0, 16), (16, 16)]))]
        announce = s.arrive(FULL, first=True, form=".expect_tx", count=size)
        orders = [announce, *copies], [*copies, announce], [s.expect(FULL, size), *copies, s.arrive(FULL, first=True)]
        return dice.choice(orders), 1
    if how == "copy and arrive":
        copies = [s.copy(**half) for half in halves]
        if dice.flip():
            return [*copies, s.copies_arrive(FULL, dice.right(".noinc", ""))], lanes
        return [*copies, s.copies_arrive(FULL, dice.right("", ".noinc")), s.arrive(FULL)], lanes
    work = [s.store(**half) for half in halves]
    if how == "copy":
        work = [
            *(s.copy(**half) for half in halves),
            "cp.async.commit_group;",
            f"cp.async.wait_group {dice.right(0, 1)};",
        ]
    release, arrivals = _release(dice, FULL, lanes, can_gather)
    return [*work, *release], arrivals


def ring(dice):
    """A producer and one or two consumers on a ring of mbarriers."""
    how, one_warp = dice.choice(("store", "bulk", "bulk", "copy", "copy and arrive")), dice.flip(0.25)
    producer = Role(1 if how == "bulk" else dice.choice((1, 1, 2)))
    consumers = [Role(lanes) for lanes in dice.choice(([1], [1], [2], [1, 1]))]
    fill, filled = _fill(dice, how, producer.lanes, not one_warp)
    producer.loop, freed = [*_wait(dice, EMPTY, "not lap", producer.lanes), *fill], 0
    for number, consumer in enumerate(consumers):
        work = [s.load(dice.choice((0, 16)), per_lane=4)]
        if consumer.lanes == 1 and dice.flip(0.25):
            done = f"cp.async.bulk.wait_group{dice.choice(('', '.read'))} {dice.right(0, 1)};"
            work = [_proxy_fence(dice), s.bulk_store(256 * number), "cp.async.bulk.commit_group;", done]
        elif how == "bulk":
            work.append(_proxy_fence(dice))
        release, arrivals = _release(dice, EMPTY, consumer.lanes, not one_warp)
        consumer.loop, freed = [*_wait(dice, FULL, "lap", consumer.lanes), *work, *release], freed + arrivals
    threads, stages = producer.lanes + sum(c.lanes for c in consumers), dice.choice((1, 1, 2, 2, 3))
    filled, freed = (dice.right(count, count + 1, max(count - 1, 1)) for count in (filled, freed))
    counts = {first + stage: count for first, count in ((FULL, filled), (EMPTY, freed)) for stage in range(stages)}
    agents = threads + producer.lanes * (how == "copy and arrive")
    trips = dice.trips(max(1, 6 - agents))  # more agents have many more interleavings
    roles = [producer, *consumers]
    return Program(
        "ring", roles, _setup(dice, counts), stages=stages, trips=trips, one_warp=one_warp, divides=dice.flip(0.3)
    )


def named_barriers(dice):
    """A producer and a consumer take turns through two named barriers, maybe beside a second pair."""

    def bar(verb, number):
        return f"bar.{dice.right(verb, 'sync', 'arrive')} {dice.right(number, 1, 2, 3)}, {dice.right(64, 32, 96)};"

    lanes = dice.choice((1, 2))
    producer = Role(lanes, loop=[bar("sync", 1), s.store(0, per_lane=16), bar("arrive", 2)], after=[bar("sync", 1)])
    consumer = Role(dice.choice((1, 2)), [bar("arrive", 1)], [bar("sync", 2), s.load(0), bar("arrive", 1)])
    roles = [producer, consumer]
    if dice.flip(0.3):
        roles.append(Role(1, [s.store(64, staged=False), bar("arrive", 3)]))
        consumer.after += [bar("sync", 3), s.load(64, staged=False)]
    return Program("named barriers", roles, stages=dice.choice((1, 2)), trips=dice.trips(4))


def prefetch(dice):
    """Two warps copy half a stage each, one iteration ahead, and read each other's half."""
    stages, depth, roles = dice.choice((2, 3)), dice.right(1, 0, 2), []
    for half in (0, 16):
        ahead = [s.copy(half, source=STAGE, ahead=stages), "cp.async.commit_group;", f"cp.async.wait_group {depth};"]
        loop = [*ahead, "bar.sync 0;", s.load(dice.right(16 - half, half, 32)), "bar.sync 0;"]
        roles.append(Role(1, [s.copy(half), "cp.async.commit_group;"], loop, ["cp.async.wait_all;"]))
    return Program("prefetch", roles, stages=stages, trips=dice.trips(4), divides=dice.flip())


def store_back(dice):
    """Two warps fill a stage, and one of them stores it in bulk."""
    stages, writers_fence = dice.choice((1, 2)), dice.flip()
    roles = []
    for half in (0, 16):
        fence = [_proxy_fence(dice)] if writers_fence or not half else []
        fill = [s.store(half), *fence, "bar.sync 0;"] if writers_fence else [s.store(half), "bar.sync 0;", *fence]
        roles.append(Role(1, loop=["bar.sync 0;", *fill]))
    depth = dice.right(stages - 1, stages)
    roles[0].loop += [s.bulk_store(0), "cp.async.bulk.commit_group;", f"cp.async.bulk.wait_group.read {depth};"]
    roles[0].after = ["cp.async.bulk.wait_group 0;"]
    return Program("store back", roles, stages=stages, trips=dice.trips(4))


def _strong(dice, verb, semantics, scope, operands):
    """A release or an acquire of a flag, by the access itself or by a fence beside it."""
    space = "shared" if "word" in operands else "global"
    scope = dice.right(scope, "cta", "sys")
    if dice.flip():
        form = f"{dice.right(semantics, 'relaxed')}.{scope}.{space}"
        return [f"{verb.replace('*', form)} {operands};"]
    weak = f"volatile.{space}" if verb[:2] in ("ld", "st") and dice.flip(0.3) else f"relaxed.{scope}.{space}"
    fence = dice.choice(("fence.acq_rel", "fence.sc")) + f".{dice.right(scope, 'cta')};"
    return [fence, f"{verb.replace('*', weak)} {operands};"][:: 1 if semantics == "release" else -1]


def flags(dice):
    """Data goes down a chain of two or three threads, each link through a flag."""
    count, by_cta = dice.choice((2, 2, 3)), dice.flip(0.6)
    scope, roles = "gpu" if by_cta else "cta", [Role() for _ in range(count)]
    in_shared = not by_cta and dice.flip()
    given = ("@%zero st.shared.u32 [word], 0;", "@%zero st.shared.u32 [word+4], 0;", "bar.sync 0;") * in_shared
    roles[0].before.append("st.global.u32 [%sink], %value;")
    for link, (writer, reader) in enumerate(pairwise(roles)):
        flag = f"[{'word' if in_shared else '%flags'}+{4 * link}]"
        verb, operands = dice.choice(
            (("st.*.u32", f"{flag}, 1"), ("red.*.add.u32", f"{flag}, 1"), ("atom.*.exch.b32", f"%y, {flag}, 1"))
        )
        writer.before += _strong(dice, verb, "release", scope, operands)
        read, *fence = _strong(dice, "ld.*.u32", "acquire", scope, f"%y, {flag}")
        once = f"{read} setp.ne.u32 %p, %y, 1; @%p ret;"
        reader.before += [s.spin_until(read, 1) if dice.flip(0.7) or reader is not roles[-1] else once, *fence]
        reader.before.append(dice.choice(("ld.global.u32 %x, [%sink];", "st.global.u32 [%sink], %value;")))
    return Program("flags", roles, given=given, ctas=count if by_cta else 1, by_cta=by_cta)


def tickets(dice):
    """Each CTA publishes a word and takes a ticket; the last one reads them all."""
    count, roles = dice.choice((2, 3)), []
    for number in range(count):
        scope = dice.right("gpu", "cta")
        take = [f"atom.{dice.right('acq_rel', 'release', 'acquire')}.{scope}.global.add.u32 %y, [%flags], 1;"]
        if dice.flip():
            fence = f"fence.acq_rel.{scope};"
            take = [fence, "atom.relaxed.gpu.global.add.u32 %y, [%flags], 1;", fence]
        reads = [f"ld.global.u32 %x, [%sink+{4 * other}];" for other in range(count) if other != number]
        last = f"setp.ne.u32 %p, %y, {count - 1}; @%p ret;"
        roles.append(Role(1, [f"st.global.u32 [%sink+{4 * number}], %value;", *take, last, *reads]))
    return Program("tickets", roles, ctas=count, by_cta=True)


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
    return Program("cluster", [sender, receiver], setup, trips=dice.trips(3), ctas=2, cluster=2, by_cta=True)


def soup(dice):
    """No protocol at all: a few operations on two mbarriers and two pieces of memory."""

    def statement():
        index, offset, fixed = dice.choice((0, 0, 1)), dice.choice((0, 16)), {"staged": False}
        choices = (
            *[s.arrive(index, **fixed)] * 4,
            *[s.wait(index, dice.choice((0, 0, 1)), **fixed)] * 3,
            s.arrive(index, first=True, form=".expect_tx", count=16, **fixed),
            s.expect(index, 16, **fixed),
            s.bulk_load(index, 64 + offset, 16, source=16 * dice.randrange(32), **fixed),
            s.store(offset, first=True, **fixed),
            s.load(offset, **fixed),
        )
        return dice.choice(choices)

    roles = [Role(1, [statement() for _ in range(dice.randint(1, 3))]) for _ in range(dice.choice((2, 2, 3)))]
    arrivals = sum("arrive" in line for role in roles for line in role.before)
    fill = [s.store(offset, staged=False).replace("st.shared", "@%zero st.shared") for offset in (0, 16)]
    counts = {index: dice.randint(1, max(arrivals, 1)) for index in (0, 1)}
    return Program("soup", roles, [*fill, *_setup(dice, counts)], one_warp=dice.flip(0.4))


FAMILIES = {ring: 40, named_barriers: 10, prefetch: 6, store_back: 6, flags: 10, tickets: 4, cluster: 7, soup: 17}


def _disturb(program, dice):
    """Drops, repeats or moves one statement."""
    block = dice.choices(program.blocks(), [len(block) for block in program.blocks()])[0]
    index, change = dice.randrange(len(block)), dice.choice(("drop", "drop", "repeat", "swap", "swap"))
    if change == "repeat":
        block.insert(index, block[index])
    elif change == "drop":
        del block[index]
    else:
        block.insert(max(index - 1, 0), block.pop(index))


def generate(seed):
    dice = Random(f"changes {seed}")
    (family,) = dice.choices(list(FAMILIES), list(FAMILIES.values()))
    changes = dice.choice((1, 1, 1, 2)) if family is not soup and dice.random() < CHANGED else 0
    wrong_choices, counter = sum(dice.random() < 0.5 for _ in range(changes)), Dice(seed)
    family(counter)
    program = family(Dice(seed, [dice.randrange(counter.calls) for _ in range(wrong_choices)]))
    for _ in range(changes - wrong_choices):
        _disturb(program, dice)
    return program
