"""Protocols on CTA barriers."""

from differential import statements as s
from differential.families import parts
from differential.programs import STAGE, Program, Role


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
        fence = [parts.proxy_fence(dice)] if writers_fence or not half else []
        fill = [s.store(half), *fence, "bar.sync 0;"] if writers_fence else [s.store(half), "bar.sync 0;", *fence]
        roles.append(Role(1, loop=["bar.sync 0;", *fill]))
    depth = dice.right(stages - 1, stages)
    roles[0].loop += [s.bulk_store(0), "cp.async.bulk.commit_group;", f"cp.async.bulk.wait_group.read {depth};"]
    roles[0].after = ["cp.async.bulk.wait_group 0;"]
    return Program("store back", roles, stages=stages, trips=dice.trips(4))
