"""Sums up what a run looked at."""

from __future__ import annotations

from fenceproof.analyze.flow import Node
from fenceproof.isa.effects import Collective, Effect, SetRegisters, Unsupported
from fenceproof.machine.naming import name_bytes, name_variable
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import UNIT_NAMES, describe_threads
from fenceproof.machine.state.footprints import Token
from fenceproof.machine.state.notes import Seen
from fenceproof.prove.findings import site_of
from fenceproof.results import Account, Action, Coverage, Role

_MOST_ROLES, _MOST_TARGETS = 12, 16


def _targets(run: Run, node: Node, seen: Seen) -> tuple[str, ...]:
    names = [
        name_bytes(run, x.region, x.low, x.high).replace("`", "") if isinstance(x, Token) else str(x)
        for x in seen.targets
    ]
    names = names or [node.instruction.opcode]
    names = list(dict.fromkeys(names))
    return (*names[:_MOST_TARGETS], *(["..."] if len(names) > _MOST_TARGETS else []))


def _orders(effect: Effect) -> bool:
    if isinstance(effect, Collective):
        return effect.orders_memory
    return effect.synchronizes and not isinstance(effect, Unsupported | SetRegisters)


def summarize(run: Run, states: int, accounts: tuple[Account, ...]) -> Coverage:
    nodes = sorted(run.notes.seen, key=lambda node: (node.instruction.line, node.instruction.column))
    seen = run.notes.seen
    actions = {
        n: Action(site_of(n, seen[n].verb), _targets(run, n, seen[n]), UNIT_NAMES.get(seen[n].unit, "")) for n in nodes
    }
    roles = [run.full]
    for lanes in sorted({seen.lanes for seen in run.notes.seen.values()}, key=int.bit_count, reverse=True):
        finer = [part for role in roles for part in (role & lanes, role & ~lanes) if part]
        roles = finer if len(finer) <= _MOST_ROLES else roles
    buffers: dict[str, None] = {}
    accesses = [seen for seen in run.notes.seen.values() if seen.verb in ("reads", "writes")]
    for target in (target for seen in accesses for target in seen.targets):
        if isinstance(target, Token) or target not in run.notes.barrier_counts:
            buffers[(name_variable(run, target) if isinstance(target, Token) else target).replace("`", "")] = None
    idle = {(a.site.ptx_line, a.site.ptx_column) for a in accounts if a.status == "unreachable"}
    unreached = [
        node
        for node in run.kernel.flow.nodes
        if _orders(node.effect) and (node.instruction.line, node.instruction.column) in idle
    ]
    return Coverage(
        roles=tuple(
            Role(describe_threads(role), tuple(actions[node] for node in nodes if run.notes.seen[node].lanes & role))
            for role in sorted(roles, key=lambda role: role & -role)
        ),
        barriers=tuple(
            name if count is None else f"{name}: {count} arrival{'s' * (count != 1)}"
            for name, count in run.notes.barrier_counts.items()
        ),
        buffers=tuple(buffers),
        accesses=len(accesses),
        unreached=tuple(site_of(node, f"`{node.name}` is never reached") for node in unreached),
        states=states,
        instructions=accounts,
        tensor_maps=tuple(run.notes.maps_used.items()),
    )
