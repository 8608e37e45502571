"""Pieces that several families use, each in a form that the dice choose."""

from differential import statements as s

FULL, EMPTY = 0, 4  # the first mbarrier of each kind


def setup(dice, counts):
    inits = [s.init(index, count) for index, count in counts.items()]
    return [*inits, dice.choice(("fence.mbarrier_init.release.cluster;", *s.PROXY_FENCES)), s.CTA_BARRIER]


def ring_counts(dice, stages, filled, freed):
    filled, freed = (dice.right(count, count + 1, max(count - 1, 1)) for count in (filled, freed))
    return {first + stage: count for first, count in ((FULL, filled), (EMPTY, freed)) for stage in range(stages)}


def proxy_fence(dice):
    return dice.right(dice.choice(s.PROXY_FENCES), "fence.proxy.async.global;", "fence.acq_rel.cta;")


def chores(dice, chance=0.5):
    return [dice.choice(s.CHORES)] * dice.flip(chance)


def early_try(dice, test, skipped):
    """`skipped` runs only if a first try fails. The answer may be kept in a predicate across other work."""
    if dice.flip(0.6):
        return [s.unless(test(), *skipped)]
    return [test(into="%ready"), *chores(dice, 0.3), s.unless("", *skipped, predicate="%ready")]


def wait(dice, index, parity, lanes, staged=True):
    """The engines assume that a warp's lanes get one answer from a poll, so only a lone lane acts on a failure."""
    parity = dice.right(parity, *(other for other in ("lap", "not lap", 0, 1) if other != parity))
    fenced = dice.flip(0.12)
    options = {"form": ".relaxed.cta" if fenced else dice.right("", ".relaxed.cta"), "staged": staged}
    options["verb"] = dice.choice(("try_wait", "try_wait", "test_wait"))

    def test(**more):
        return s.attempt(index, parity, **options, **more)

    spin = s.until(test(), *chores(dice)) if dice.flip(0.15) and lanes == 1 else s.wait(index, parity, **options)
    waits = [dice.right(spin, test())]
    if dice.flip(0.2) and lanes == 1:
        waits = early_try(dice, test, [*chores(dice, 0.3), *waits])
    return waits + ["fence.acq_rel.cta;"] * fenced


def release(dice, index, lanes, can_gather):
    """The statements, and how many arrivals they make."""
    if lanes == 2 and can_gather and dice.flip():
        return [s.WARP_BARRIER, s.arrive(index, first=dice.right(True, False))], 1
    if dice.flip(0.12):
        return ["fence.acq_rel.cta;", s.arrive(index, form=".relaxed.cta")], lanes
    count = dice.choice((None, None, 2))
    return [s.arrive(index, form=dice.right("", ".relaxed.cta"), count=count)], lanes * (count or 1)


def announced(dice, copies, size):
    """`copies` and the one arrival that expects their bytes."""
    size = dice.right(size, size - 16, size + 16)
    announce = s.arrive(FULL, first=True, form=".expect_tx", count=size)
    orders = [announce, *copies], [*copies, announce], [s.expect(FULL, size), *copies, s.arrive(FULL, first=True)]
    return dice.choice(orders)
