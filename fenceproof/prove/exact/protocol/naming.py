"""The user's names for bytes and threads."""

from __future__ import annotations

from collections.abc import Sequence

from fenceproof.prove.exact.program.layout import Layout
from fenceproof.prove.exact.program.operations import Span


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
    if variable is None or variable.size == span.size:
        return memory_name(layout, span)
    return f"`{variable.label}[{(span.extent[0] - variable.start) // span.size}]`"


def threads_name(threads: Sequence[int]) -> str:
    if len(threads) == 1:
        return f"thread {threads[0]}"
    runs = [(t, t) for t in threads[:1]]
    for thread in threads[1:]:
        runs[-1:] = [(runs[-1][0], thread)] if thread == runs[-1][1] + 1 else [runs[-1], (thread, thread)]
    return "threads " + ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
