"""The user's names for bytes and barriers."""

from __future__ import annotations

from fenceproof.oracles.exact.program.layout import Layout
from fenceproof.oracles.exact.program.operations import Span


def _home(layout: Layout, span: Span) -> tuple[str, int]:
    variable = None if span.region.cta is None else layout.variable_at(span.extent[0])
    return (f"`{variable.label}`", variable.start) if variable else (span.region.label, 0)


def memory_name(layout: Layout, span: Span) -> str:
    return _home(layout, span)[0]


def bytes_name(layout: Layout, span: Span, offset: int) -> str:
    name, start = _home(layout, span)
    return f"bytes {offset - start}..{offset - start + span.size} of {name}"


def barrier_name(layout: Layout, span: Span) -> str:
    variable = layout.variable_at(span.extent[0])
    if variable.size == span.size:
        return memory_name(layout, span)
    return f"`{variable.label}[{(span.extent[0] - variable.start) // span.size}]`"


def plural(action: str) -> str:
    verb, _, rest = action.partition(" ")
    return f"{verb.removesuffix('es' if verb.endswith('sses') else 's')} {rest}"
