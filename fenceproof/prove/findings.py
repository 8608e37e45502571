"""From a violation on a concrete path to a finding, with its schedule and its witness."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from fenceproof.analyze.flow import Node
from fenceproof.isa.effects import Barrier
from fenceproof.machine.memory.copies import cancelled_cluster
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import UNIT_NAMES, Event, Violation, describe_threads
from fenceproof.machine.state.inputs import BUFFER_ALIGNMENT, Inputs
from fenceproof.machine.state.tables import State
from fenceproof.ptx.syntax import Dim3
from fenceproof.results import Finding, Loaded, Severity, Site, Step, Witness
from fenceproof.results import Value as GivenValue
from fenceproof.terms import algebra as t
from fenceproof.terms.path import Example, NoAnswer
from fenceproof.terms.rewrite import members
from fenceproof.terms.term import Term, Value, symbols_of

_LONGEST_CHAIN = 6


def site_of(node: Node, label: str) -> Site:
    return Site(node.instruction.line, node.instruction.column, node.instruction.source, label)


def _plural(text: str) -> str:
    verb, space, rest = text.partition(" ")
    return (verb[:-2] if verb.endswith("sses") else verb.removesuffix("s")) + space + rest.replace("its ", "their ")


def _sentence(run: Run, event: Event) -> str:
    who = describe_threads(event.lanes)
    several = who.startswith(("threads", "warps"))
    where = f" of CTA {event.cta}" if run.inputs.ctas > 1 else ""
    return f"{who}{where} {_plural(event.text) if several else event.text}"


def plain_finding(run: Run, violation: Violation, severity: Severity) -> Finding:
    sites = tuple(site_of(event.node, _sentence(run, event)) for event in violation.events)
    return Finding(
        violation.kind, severity, violation.message, sites, violation.notes, fix=violation.fix, rule=violation.rule
    )


def _position(history: Sequence[Event], event: Event) -> int:
    """How many events came before it."""
    return next((index + 1 for index in reversed(range(len(history))) if history[index] is event.previous), 0)


def _chain(history: Sequence[Event], earlier: Event, later: Event) -> list[Event]:
    """The releases and acquires by which the threads of `later` first learn of `earlier`."""
    carriers: list[tuple[int, int, list[Event]]] = [(earlier.cta, earlier.lanes, [])]
    channels: dict[Hashable, list[Event]] = {}
    for event in history[_position(history, earlier) : _position(history, later)]:
        if event.gives is not None and event.gives not in channels:
            found = next((chain for cta, lanes, chain in carriers if cta == event.cta and lanes & event.lanes), None)
            if found is not None:
                channels[event.gives] = [*found, event]
        chain = next((channels[channel] for channel in event.takes if channel in channels), None)
        if chain is not None and not any(cta == event.cta and not event.lanes & ~lanes for cta, lanes, _ in carriers):
            carriers.append((event.cta, event.lanes, chain if chain[-1] is event else [*chain, event]))
    return next((chain for cta, lanes, chain in carriers if cta == later.cta and lanes & later.lanes), [])


def _step(history: Sequence[Event], event: Event) -> Step:
    place, lane = (event.node.instruction.line, event.node.instruction.column), event.lanes & -event.lanes
    runs = sum(
        other.counts and other.cta == event.cta and bool(other.lanes & lane)
        and (other.node.instruction.line, other.node.instruction.column) == place
        for other in history[: _position(history, event)]
    )  # fmt: skip
    # A thread that waits at a CTA barrier was counted when it arrived, unless that is this very step.
    own_turn = next((e for e in history[_position(history, event) :] if e.counts), None)
    passes_barrier = isinstance(event.node.effect, Barrier) and not (
        own_turn and own_turn.node is event.node and own_turn.lanes & lane
    )
    several = describe_threads(event.lanes).startswith(("threads", "warps"))
    return Step(
        site_of(event.node, _plural(event.text) if several else event.text),
        event.cta,
        members(event.lanes),
        max(runs - passes_barrier, 0),
        completion=bool(event.unit),
        reads_from=event.reads_from,
        unit=UNIT_NAMES.get(event.unit, ""),
        barrier=event.barrier,
        phase=event.phase,
    )


def _schedule(history: Sequence[Event], violation: Violation) -> tuple[tuple[Step, ...], str]:
    """The steps for the reader, and a note on what orders the first two events."""
    first, *others = violation.events
    chain = _chain(history, others[0], first) if others and first.token and others[0].token else []
    chain = chain if len(chain) <= _LONGEST_CHAIN else [*chain[:2], *chain[-2:]]
    events = sorted([*chain, *others, first], key=lambda event: (_position(history, event), event is first))
    if violation.reverse and others and not chain and not others[0].unit:
        events.remove(others[0])
        events.append(others[0])
    steps = []
    for index, event in enumerate(events):
        after = tuple(
            i for i, before in enumerate(events[:index]) if before.gives is not None and before.gives in event.takes
        )
        issuers = [
            i
            for i, e in enumerate(events[:index])
            if event.unit and not e.unit and e.cta == event.cta and e.lanes & event.lanes
        ]
        step = replace(_step(history, event), after=(*after, *issuers[-1:]))
        late = violation.reverse and others and event is others[0] and event is events[-1]
        steps.append(replace(step, site=replace(step.site, label=f"{step.site.label}, too late")) if late else step)
    names = list(
        dict.fromkeys(f"`{e.barrier}`" if "barrier " not in f"{e.barrier} " else e.barrier for e in chain if e.barrier)
    )
    return tuple(steps), f"the threads synchronize through {' and '.join(names)}" if names else ""


def _remaining_values(run: Run, state: State) -> Example:
    """Numbers for what the concrete run left open: loaded data, and parameters that it was not given."""
    conditions = state.facts.conditions()
    symbols = symbols_of(conditions)
    loaded = [symbol for symbol in symbols if symbol.op == "loaded" and not symbol.varying]
    fields = run.inputs.fields.values()
    wanted: list[Value] = [field.value for field in fields if not symbols_of([field.value]).isdisjoint(symbols)]
    for symbol in loaded:
        memory = run.inputs.memory_of(symbol.args[0])
        wanted += [symbol.term, t.sub(symbol.args[0], memory.start)] if memory else []
    # A witness gives a pointer no address, and an allocator aligns it. So an index must misalign it, if one can.
    starts = [memory.start for base, memory in run.inputs.memories.items() if base in symbols]
    aligned = [t.equal(t.mod(start, BUFFER_ALIGNMENT)) for start in starts]
    for known in dict.fromkeys(((*conditions, *aligned), tuple(conditions))) if wanted else ():
        with suppress(NoAnswer):
            if example := run.solver.example(known, wanted, precise=True):
                return example
    return Example(0, {})


def _numbers(values: Sequence[Value]) -> Dim3:
    x, y, z = (value if isinstance(value, int) else value.low for value in values)
    return x, y, z


def _ctaid(inputs: Inputs, cluster: Dim3, inside: Dim3 = (0, 0, 0)) -> Dim3:
    return _numbers(
        [index * size + offset for index, size, offset in zip(cluster, inputs.launch.cluster, inside, strict=True)]
    )


def _witness(run: Run, state: State, order: Sequence[Step]) -> Witness:
    inputs, known = run.inputs, _remaining_values(run, state).values
    pointers = {key for key, param in run.launch.params.items() if param.buffer} | run.kernel.pointers
    pointers |= {key for key in run.notes.maps_used if key[1] == 0 and run.kernel.function.params[key[0]].size == 8}
    values = []
    for key, field in inputs.fields.items():
        number = field.value if isinstance(field.value, int) else known.get(field.value)
        is_null = isinstance(field.value, Term) and state.facts.bounds(field.value) == (0, 0)
        if key in pointers and not (is_null or isinstance(field.value, int)):
            continue
        pointers.discard(key)
        if number is None and isinstance(field.value, Term):
            number = min(max(0, field.value.low), field.value.high)
        values.append(GivenValue(key, field.size, (number or 0) % (1 << 8 * field.size)))
    memory = [Loaded(*where, value) for where, value in inputs.drawn.items() if value]
    for symbol in symbols_of(known):
        if (
            symbol.op == "loaded"
            and symbol.term in known
            and (home := inputs.memory_of(symbol.args[0]))
            and isinstance(home.key, tuple)
        ):
            offset, size = known[t.sub(symbol.args[0], home.start)], symbol.name
            memory.append(Loaded(home.key, offset, size, known[symbol.term] % (1 << 8 * size)))
    counts = _numbers(inputs.cluster_counts)
    ctas = [
        _ctaid(inputs, _numbers(inputs.clusters[cta // inputs.cluster_size]), inputs.index_in_cluster(cta))
        for cta in range(inputs.ctas)
    ]
    answers = (cancelled_cluster(counts, inputs.clusters, number) for number in range(state.cancelled))
    cancelled = tuple(_ctaid(inputs, answer) for answer in answers if answer)
    return Witness(
        _ctaid(inputs, counts),
        tuple(ctas),
        tuple(values),
        tuple(sorted(pointers)),
        tuple(memory),
        dict(run.notes.maps_used),
        cancelled,
        tuple(order),
    )


def concrete_finding(run: Run, state: State, violation: Violation, inputs: Mapping[str, int]) -> Finding:
    history = list(state.trace.history())[::-1] if state.trace else []
    schedule, link = _schedule(history, violation)
    pair = list(violation.events[:2]) if violation.reverse else list(reversed(violation.events[:2]))
    is_wait = violation.kind in ("deadlock", "divergence") or not (violation.reverse or violation.events[0].token)
    # A poll succeeds only if it comes after all that its phase counts.
    polled = {event.takes[0] for event in history if event.pinned and event.barrier and event.takes} - {None}
    pinned = [
        event
        for event in history
        if (event.pinned or event.gives in polled) and not any(event.previous is e.previous for e in pair)
    ]
    # A spin that misses its value must not look before that value has gone.
    spins = [e for e in violation.events if violation.kind == "deadlock" and e.node in run.kernel.spins]
    order = [_step(history, event) for event in (*pinned, *(spins if is_wait else pair))]
    finding = plain_finding(run, violation, "error")
    notes = (link, *finding.notes) if link else finding.notes
    return replace(finding, notes=notes, inputs=inputs, schedule=schedule, witness=_witness(run, state, order))
