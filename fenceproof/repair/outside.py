"""Repairs of a wait for, or a signal to, the host or another GPU."""

from __future__ import annotations

from collections.abc import Iterator

from fenceproof.repair.changes import Change
from fenceproof.repair.fault import Fault
from fenceproof.repair.fences import with_ordering


def system_orders(fault: Fault) -> Iterator[Change]:
    if not fault.finding.rule.startswith("outside-"):
        return
    flag, is_wait = fault.sites[1], fault.finding.rule.startswith("outside-flag")
    semantics = "acq_rel" if flag.opcode.startswith("atom") else "acquire" if is_wait else "release"
    prefix = "multimem." * flag.opcode.startswith("multimem.")
    opcode = prefix + with_ordering(flag.opcode.removeprefix(prefix), semantics, "sys")
    yield fault.editor.set_opcode(flag, opcode, f"make it `.{semantics}.sys`", 1 / 32)
