"""Fences, and the release and acquire patterns that they begin and end."""

from __future__ import annotations

from typing import NamedTuple

from fenceproof.isa.effects import Fence, Order, ProxyFence, Scope, Unit
from fenceproof.machine.handlers import handles
from fenceproof.machine.memory.races import ASYNC
from fenceproof.machine.run import Run
from fenceproof.machine.state.footprints import Region, Token
from fenceproof.machine.state.knowledge import FENCED
from fenceproof.machine.sync.phases import INIT_FENCED
from fenceproof.machine.turn import Outcome, Turn
from fenceproof.terms.rewrite import restrict

LEVELS = (Scope.CTA, Scope.CLUSTER, Scope.GPU)
_FULL = Order(Scope.GPU, acquire=True, release=True)
_HALF_BRIDGED = "released towards the async proxy"


def effective(run: Run, order: Order) -> Order:
    return _FULL if run.strengthened and order.scope else order


def release(turn: Turn, threads: int, order: Order, level: Scope, holder: int, only: int = -1) -> None:
    """Gives `holder` what a strong write of `threads` publishes to readers at distance `level`."""
    run, cause = turn.run, turn.state.cause
    if order.scope < level:
        return
    if order.release:
        if order.scope >= Scope.CLUSTER:
            cause.derive(INIT_FENCED, run.tokens["init"], threads)
        cause.flow(threads, holder, threads, only)
    else:
        cause.flow(threads << run.plane("released", level), holder, threads, only, FENCED << level)


def acquire(turn: Turn, threads: int, order: Order, level: Scope, holder: int) -> None:
    if order.scope >= level:
        turn.state.cause.flow(holder, threads if order.acquire else threads << turn.run.plane("pending", level))


def _shared_tokens(turn: Turn, space: str) -> int:
    run, cta = turn.run, turn.group.cta
    return sum(run.tokens[Region("shared", c)] for c in ((cta,) if space == "shared::cta" else run.cluster_ctas(cta)))


class _Sequenced(NamedTuple):
    """The variant of accesses that lie behind a `fence.sc`."""

    scope: Scope
    cta: int
    is_observed: bool = False  # a write behind that fence has been read. A second read cannot stand for the first


def observe_fences(turn: Turn, threads: int, holder: int) -> None:
    """A read learns of the writer's fences, and hands that on wherever its thread synchronizes."""
    cause = turn.state.cause
    for fact in cause.facts.copy():
        if fact.seen & holder and isinstance(fence := fact.variant, _Sequenced) and not fence.is_observed:
            cause.add(fact.tokens, fact.lanes, 0, threads, variant=fence._replace(is_observed=True))


def _follow_earlier_fences(turn: Turn, scope: Scope) -> None:
    """A `fence.sc` that precedes a write in causality order also precedes any `fence.sc` after a read of that write.

    The other order would put the read before the write. So the two fences synchronize, although the write is relaxed.
    """
    run, cause, threads, cta = turn.run, turn.state.cause, turn.threads, turn.group.cta
    behind: dict[Token, int] = {}
    for fact in cause.facts:
        if not (isinstance(earlier := fact.variant, _Sequenced) and earlier.is_observed) or threads & ~fact.seen:
            continue
        if min(scope, earlier.scope) >= run.distance(cta, earlier.cta):
            for token in run.tokens.each(fact.tokens):
                behind[token] = behind.get(token, 0) | fact.lanes
    if fenced := sum(token.bit for token, lanes in behind.items() if not token.lanes & ~lanes):
        cause.tell(threads, fenced)
    cause.derive(_Sequenced(scope, cta), run.tokens["generic"], threads)


def _own_inits(run: Run, threads: int) -> list[tuple[int, int]]:
    """Sets of those threads, each with the inits that it has made itself."""
    found: dict[int, int] = {}
    for token in run.tokens.each(run.tokens["init"]):
        if makers := token.lanes & threads:
            found[makers] = found.get(makers, 0) | token.bit
    return list(found.items())


@handles(Fence)
def fence(turn: Turn, effect: Fence) -> Outcome | None:
    run, cause, threads = turn.run, turn.state.cause, turn.threads
    is_optional = not run.program.slice.needs_its_threads(turn.node) and restrict(turn.guard, turn.lanes) != 1
    if is_optional or restrict(turn.values[run.program.presence], turn.lanes) != 1:
        return None  # less order can only give more alarms
    sequential = effect.sequential and run.precision.ordered_fences
    if sequential and turn.interleave(1) is None:
        return Outcome.BLOCKED
    order, restriction = effective(run, effect.order), "" if run.strengthened else effect.only
    levels = [level for level in LEVELS if level <= order.scope]
    only = _shared_tokens(turn, restriction) if restriction.startswith("shared") else -1
    if order.acquire and run.kernel.has_relaxed:
        for level in levels:
            cause.unstage(threads, run.plane("pending", level), only)
    if sequential:
        cta = turn.group.cta
        domains = {Scope.CTA: cta, Scope.CLUSTER: run.cluster_ctas(cta)[0], Scope.GPU: 0}
        holders = sum(run.holder("sc", level, domains[level]) for level in levels)
        # The order of these fences only rules out stale flags. Data needs a release and an acquire as well.
        cause.flow(holders, threads, only=run.tokens["flag"])
        cause.flow(threads, holders, threads, only=run.tokens["flag"])
        _follow_earlier_fences(turn, order.scope)
        run.assume("`fence.sc` instructions are ordered as they run")
    if effect.to_async:
        source, variant = (None, _HALF_BRIDGED) if effect.order.release else (_HALF_BRIDGED, ASYNC)
        turn.cross(cause, variant, only & run.tokens["generic"], threads, source)
    for releasing, tokens in _own_inits(run, threads) if restriction == "init" else [(threads, only)]:
        if order.release and order.scope >= Scope.CLUSTER:
            cause.derive(INIT_FENCED, tokens & run.tokens["init"], releasing)
        if order.release and run.kernel.has_relaxed:
            planes = [run.plane("released", level) for level in levels]
            cause.stage(releasing, planes, sum(FENCED << level for level in levels), tokens)
    turn.cover("fences")
    turn.record(f"runs `{turn.node.instruction.opcode}`", pinned=sequential)
    return None


@handles(ProxyFence)
def proxy_fence(turn: Turn, effect: ProxyFence) -> None:
    run, tokens = turn.run, turn.run.tokens
    turn.cover("fences")
    turn.record(f"runs `{effect.name}`")
    covered = 0
    for space in run.model.spaces_bridged(effect.name, "async"):
        covered |= tokens["global"] if space == "global" else _shared_tokens(turn, space)
    crossing = tokens["generic"] | tokens["async"] & tokens["global"]
    if run.model.rulings["overwrite-after-tcgen05-read"] != "fine":
        crossing |= tokens[Unit.TC_PIPE]
    turn.cross(turn.state.cause, ASYNC, covered & crossing, turn.threads)
    if run.model.rulings["global-fence-in-other-cta"] != "fine":
        turn.state.cause.derive((ASYNC, turn.group.cta), covered & crossing & tokens["global"], turn.threads)
