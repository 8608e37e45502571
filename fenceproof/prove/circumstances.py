"""Says which CTAs a witness runs, and what it needs memory to hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from fenceproof.analyze.flow import Node
from fenceproof.analyze.slicing import Slice
from fenceproof.isa.effects import Access
from fenceproof.launch.fields import FieldName
from fenceproof.launch.types import ParamKey
from fenceproof.machine.run import Run
from fenceproof.machine.state.events import Event
from fenceproof.results import CONTENTS_NOTE, Finding, Loaded, Witness
from fenceproof.terms.rewrite import at_thread, members
from fenceproof.terms.term import is_varying

_MOST_SHOWN = 6
_TYPES = {1: ":u8", 2: ":s16", 4: "", 8: ":s64"}  # as `assume` writes them


def with_circumstances(finding: Finding, run: Run, events: Sequence[Event]) -> Finding:
    assert finding.witness
    notes = [*_ctas(finding.witness), *_contents(finding.witness, run, events)]
    fields = (field for field in run.inputs.fields.values() if field.name in finding.inputs)
    names = {field.name: name for field in fields if (name := _named(field.name, field.key, run)) != field.name}
    return replace(finding, notes=(*finding.notes, *notes), names=names)


def _named(written: str, key: ParamKey, run: Run) -> str:
    """A spec's key, with the parameter's name for its position."""
    names, position = run.launch.names, str(key[0])
    name = names[key[0]] if key[0] < len(names) else ""
    return (
        name + written.removeprefix(position) if names.count(name) == 1 and name and written[0].isdigit() else written
    )


def _ctas(witness: Witness) -> Iterator[str]:
    """Nothing where they are the first of the grid, as their numbers in the report suggest."""
    if all(cta == (number, 0, 0) for number, cta in enumerate(witness.ctas)):
        return
    places = [f"CTA {number} at {cta}" for number, cta in enumerate(witness.ctas[:_MOST_SHOWN])]
    which = f"with {', '.join(places)}" if len(places) > 1 else f"in the CTA at {witness.ctas[0]}"
    yield f"it shows {which}, in a grid of {list(witness.grid)}"


def _contents(witness: Witness, run: Run, events: Sequence[Event]) -> Iterator[str]:
    steering = _steering_buffers(run)
    held = [element for element in witness.memory if element.pointer in steering]
    shown = held if len(held) <= _MOST_SHOWN else (_read_by(events, run, held) or held)[:_MOST_SHOWN]
    parts = [_element(element, run) for element in sorted(shown, key=lambda element: (element.pointer, element.offset))]
    parts += [f"{len(held) - len(shown)} more made-up values"] if len(held) > len(shown) else []
    parts += [f"zeros in `{_buffer(key, run)}`" for key in sorted(steering - {element.pointer for element in held})]
    if parts:
        yield CONTENTS_NOTE + ", ".join(parts)


def _steering_buffers(run: Run) -> set[ParamKey]:
    """Those whose unknown contents reach an address or a branch, and not just what is stored."""
    kernel = run.kernel
    loads = _steering_loads(run, frozenset())
    if any("shared" in kernel.origins.spaces(load.ref) for load in loads):
        loads = _steering_loads(
            run, frozenset(node for node in run.precision.stored if not any(kernel.global_refs(node)))
        )
    origins = (origin for load in loads if not kernel.is_filled(load.ref) for origin in kernel.origins.of(load.ref))
    return {origin.name for origin in origins if isinstance(origin.name, tuple)}


def _steering_loads(run: Run, stored: frozenset[Node]) -> list[Access]:
    needed = Slice(run.kernel, replace(run.precision, compared=frozenset(), stored=stored)).slots
    effects = (node.effect for node in run.kernel.flow.nodes)
    return [load for load in effects if isinstance(load, Access) and not needed.isdisjoint(load.results)]


def _read_by(events: Sequence[Event], run: Run, held: Sequence[Loaded]) -> list[Loaded]:
    threads = [thread for event in events[:2] for thread in islice(members(event.lanes), 2)]
    own = [(key, offsets) for key, offsets in run.inputs.draws if is_varying(offsets)]
    places = {(key, at_thread(offsets, thread)) for key, offsets in own for thread in threads}
    return [element for element in held if (element.pointer, element.offset) in places]


def _buffer(key: ParamKey, run: Run) -> str:
    is_whole = run.kernel.function.params[key[0]].size == 8
    written = _named(str(FieldName(*key, None if is_whole else "s64")), key, run)
    return f"p{written}" if written[0].isdigit() else written


def _element(element: Loaded, run: Run) -> str:
    bits, buffer = 8 * element.size, _buffer(element.pointer, run)
    value = element.value - (element.value >> bits - 1 << bits if element.size > 1 else 0)
    index, skew = divmod(element.offset, element.size)
    if skew or element.size not in _TYPES or not buffer.isidentifier():
        return f"{value} in bytes {element.offset}..{element.offset + element.size} behind `{buffer}`"
    return f"`{buffer}[{index}{_TYPES[element.size]}] = {value}`"
