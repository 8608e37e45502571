"""The names that a report gives to bytes, variables and barriers."""

from __future__ import annotations

from collections.abc import Hashable

from fenceproof.launch.types import SharedRegion
from fenceproof.machine.run import Run
from fenceproof.machine.state.footprints import Region, Token


def _home(run: Run, low: int, high: int) -> SharedRegion | None:
    for part in run.launch.shared_parts:
        dynamic = run.launch.shared[-1]
        if (start := dynamic.start + part.start) <= low and high <= start + part.size:
            return SharedRegion(dynamic.name, part.label, start, part.size)
    return next((region for region in reversed(run.launch.shared) if region.start <= low), None)


def name_bytes(run: Run, region: Region, low: int, high: int) -> str:
    if region.space == "tmem":
        return f"columns {low % 512}..{(high - 1) % 512 + 1} of tensor memory"
    if region.space == "global":
        label = next((m.label for m in run.inputs.memories.values() if m.key == region.owner), "a tensor")
        return f"bytes {low}..{high} of {label}" if label != "a tensor" and region.shift == 0 else f"part of {label}"
    home = _home(run, low, high)
    text = f"bytes {low - home.start}..{high - home.start} of `{home.label}`" if home else f"shared bytes {low}..{high}"
    return text + in_cta(run, region.owner)


def name_variable(run: Run, token: Token, byte: int | None = None) -> str:
    text = name_bytes(run, token.region, token.low if byte is None else byte, token.high)
    return text.partition(" of ")[2].partition(" in CTA")[0] or "shared memory"


def name_barrier(run: Run, cta: int, offset: int) -> str:
    home = _home(run, offset, offset + 8)
    if home is None:
        return f"shared+{offset}"
    at = offset - home.start
    where = "" if home.size == 8 else f"[{at // 8}]" if home.size <= 256 else f"+{at}"
    return f"{home.label}{where}" + (f"@{cta}" if run.inputs.ctas > 1 else "")


def in_cta(run: Run, cta: Hashable) -> str:
    return f" in CTA {cta}" if run.inputs.ctas > 1 else ""
