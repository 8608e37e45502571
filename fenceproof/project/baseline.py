"""Findings that a project has accepted, each with its reason.

An item excuses exactly one finding, so a second one that looks the same is new. The engine reports one fault of a
kind for each instruction, so another could hide behind an accepted error: such an item also holds only while the
kernel's protocol stays as it was.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fenceproof.errors import InputError
from fenceproof.project.storage import write_whole
from fenceproof.ptx.text import decode, read_bytes
from fenceproof.report.entries import Entry
from fenceproof.report.identity import identity, protocol_digest
from fenceproof.results import Finding

FORMAT = 1
MAX_BYTES = 16 << 20


@dataclass(frozen=True, slots=True, order=True)
class Key:
    path: str  # the input as the configuration names it; the files within a folder may change their names
    kernel: str
    kind: str
    severity: str
    sites: tuple[str, ...]

    @staticmethod
    def of(path: str, entry: Entry, finding: Finding) -> Key:
        return Key(path, entry.name, finding.kind, finding.severity, identity(finding, entry.sources))


@dataclass(frozen=True, slots=True, order=True)
class Item:
    key: Key
    reason: str
    protocol: str = ""  # its digest; a warning changes no verdict, and needs none
    message: str = ""  # for the reader only: the wording may change between releases


class Ledger:
    """Hands out each item of a baseline once."""

    def __init__(self, items: Iterable[Item]) -> None:
        self.unused = list(items)
        self.lapsed: list[Item] = []  # found again, but in a changed protocol

    def excuse(self, path: str, entry: Entry) -> Entry:
        accepted = {}
        for index, found in enumerate(items_for(path, entry, "") if self.unused else ()):
            alike = [item for item in self.unused if item.key == found.key]
            if holding := [item for item in alike if item.protocol == found.protocol]:
                self.unused.remove(holding[0])
                accepted[index] = holding[0].reason
            elif alike:
                self.unused.remove(alike[0])
                self.lapsed.append(alike[0])
        return replace(entry, accepted=accepted)


def items_for(path: str, entry: Entry, reason: str) -> list[Item]:
    """One for each open finding."""
    findings = entry.open_findings
    protocol = protocol_digest(entry.result.coverage, entry.sources) if findings else ""
    return [
        Item(Key.of(path, entry, f), reason, protocol if f.severity == "error" else "", f.message) for f in findings
    ]


def read_baseline(file: Path) -> list[Item]:
    if not file.exists():
        return []
    try:
        document = json.loads(decode(read_bytes(file, MAX_BYTES), str(file)))
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it nests too deeply or holds too long a number")
        raise InputError(str(file), getattr(error, "lineno", None), f"this is not valid JSON: {cause}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(str(file), None, f"`format` must be {FORMAT}; a later one needs a later fenceproof")
    if not isinstance(document.get("accepted"), list):
        raise InputError(str(file), None, "`accepted` must be a list")
    return [_item(file, number, data) for number, data in enumerate(document["accepted"], 1)]


def write_baseline(file: Path, items: Iterable[Item]) -> None:
    accepted = [
        {"reason": item.reason, "message": item.message, **asdict(item.key), "protocol": item.protocol}
        for item in sorted(items)
    ]
    write_whole(file, json.dumps({"format": FORMAT, "accepted": accepted}, indent=2) + "\n")


def _item(file: Path, number: int, data: Any) -> Item:
    def require(key: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise InputError(str(file), None, f"accepted finding {number} needs `{key}`, {wanted}")

    fields = data if isinstance(data, dict) else {}
    for key in ("path", "kernel", "kind", "severity", "reason"):
        require(key, isinstance(fields.get(key), str) and bool(fields[key].strip()), "a string that is not empty")
    sites = fields.get("sites")
    require("sites", isinstance(sites, list) and all(isinstance(site, str) for site in sites), "a list of strings")
    found = Key(data["path"], data["kernel"], data["kind"], data["severity"], tuple(sorted(data["sites"])))
    return Item(found, data["reason"], str(data.get("protocol", "")), str(data.get("message", "")))
