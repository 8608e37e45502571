"""Names a finding without line numbers, so that it is known again after an edit elsewhere."""

from __future__ import annotations

import hashlib
import json
import re
from itertools import chain

from fenceproof.frames import base_name, own_frames
from fenceproof.report.sources import Sources
from fenceproof.results import Coverage, Finding, Site

_OPCODE = re.compile(r"[\s{]*(?:[\w$]+:\s+)?(?:@!?%?\w+\s+)?([a-z][\w.:]*)")
_FUNCTION = re.compile(r"\.(entry|func)\b")


def identity(finding: Finding, sources: Sources) -> tuple[str, ...]:
    """One name for each distinct site, sorted: which site comes first depends on the schedule that was found."""
    return tuple(sorted({_in_source(site, sources) or _in_ptx(site, sources) for site in finding.sites}))


def protocol_digest(coverage: Coverage, sources: Sources) -> str:
    """Changes when a line that synchronizes or makes a checked access is added, removed, edited or reordered."""
    names: dict[tuple[tuple[str, int], ...], str] = {}
    for site in {action.site for role in coverage.roles for action in role.actions}:
        if name := _in_source(site, sources):
            names[tuple((base_name(frame.file), frame.line) for frame in own_frames(site))] = name
        else:
            names[("", site.ptx_line), ("", site.ptx_column)] = _in_ptx(site, sources)
    return hashlib.sha256(json.dumps([names[place] for place in sorted(names)]).encode()).hexdigest()[:16]


def _in_source(site: Site, sources: Sources) -> str:
    """`kernel.cu: x = ring[t];`, through each of the user's frames. Empty unless all of them can be read."""
    names = []
    for frame in own_frames(site):
        place = sources.in_source(frame)
        if place is None:
            return ""
        names.append(f"{base_name(frame.file)}: {' '.join((place.text or '').split())}")
    return " > ".join(names)


def _in_ptx(site: Site, sources: Sources) -> str:
    """`ld.shared.u32 #3`: the third such instruction of its function."""
    line = sources.in_ptx(site).text
    match = _OPCODE.match(line, site.ptx_column) if line else None
    if match is None:
        return f"PTX line {site.ptx_line}"
    opcode = re.compile(rf"(?<![\w.:$%]){re.escape(match[1])}(?![\w.:])")
    count = 1
    above = (sources.ptx_lines[index] for index in range(site.ptx_line - 2, -1, -1))
    for earlier in chain([match.string[: match.start(1)]], above):
        code = earlier.partition("//")[0]
        count += len(opcode.findall(code))
        if _FUNCTION.search(code):
            break
    return f"{match[1]} #{count}"
