"""Chooses, of the frames that an instruction was inlined through, the one that its author would look at."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from fenceproof.ptx.syntax import SourceLocation
from fenceproof.results import Finding, Site

_LIBRARY = re.compile(
    r"(^|/)(include/(cutlass|cute|cub|thrust|crt|cooperative_groups)|cccl|site-packages|dist-packages"
    r"|triton/(language|experimental)|cuda/(std|crt|__\w+)|usr/include|usr/local/cuda[^/]*)/"
    r"|(^|/)(sm_\d+_\w+|device_\w*functions|cuda_(fp\d+|bf16|pipeline\w*|awbarrier\w*))\.h(pp)?$"
)
# Thin wrappers of one instruction. In a kernel that is all library code, their caller says more.
_WRAPPER = re.compile(r"(^|/)(arch|cute|pipeline|thread|cuda)/|intrinsics|util_ptx|/strong_(load|store)")


def is_library(file: str) -> bool:
    return bool(_LIBRARY.search(file.replace("\\", "/")))


def base_name(file: str) -> str:
    return PurePosixPath(file.replace("\\", "/")).name


def frames_of(site: Site) -> list[SourceLocation]:
    """Outermost first. Line 0 is the compiler's mark for code that belongs to no line."""
    if site.source is None:
        return []
    return [frame for frame in (*reversed(site.source.inlined_at), site.source) if frame.line > 0]


def own_frames(site: Site) -> list[SourceLocation]:
    return [frame for frame in frames_of(site) if not is_library(frame.file)]


def shared_depth(finding: Finding) -> int:
    """How many of the user's outer frames all sites share: a call that holds the whole fault points at nothing."""
    chains = {tuple((frame.file, frame.line) for frame in own_frames(site)) for site in finding.sites}
    if len(chains) < 2:
        return 0
    depth = 0
    while all(len(chain) > depth + 1 for chain in chains) and len({chain[depth] for chain in chains}) == 1:
        depth += 1
    return depth


def lead_frame(site: Site, depth: int = 0) -> SourceLocation | None:
    if own := own_frames(site):
        return own[min(depth, len(own) - 1)]
    frames: Sequence[SourceLocation] = frames_of(site)
    callers = [frame for frame in frames if not _WRAPPER.search(frame.file)] or frames[:1]
    return callers[-1] if callers else None


def brief(frame: SourceLocation) -> str:
    return f"{base_name(frame.file)}:{frame.line}"


def inlining(site: Site, lead: SourceLocation | None) -> str:
    """What lies inside and outside the lead frame, in a few words."""
    frames = frames_of(site)
    if lead is None:
        return ""
    at = frames.index(lead)
    parts = [f"inlined from {brief(frames[-1])}"] if at + 1 < len(frames) else []
    if at > 0:
        parts.append(f"called at {brief(frames[at - 1])}")
    return ", ".join(parts)
