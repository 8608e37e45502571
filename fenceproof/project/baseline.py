"""Findings that a project has accepted, each with its reason.

An item excuses exactly one finding, so a second one that looks the same is new. The engine reports one fault of a
kind for each instruction, so another could hide behind an accepted error: such an item also holds only while the
kernel's protocol stays as it was.
"""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fenceproof.errors import InputError
from fenceproof.launch.demangle import full_name, name_in, signature
from fenceproof.launch.released_names import released_name
from fenceproof.project.storage import write_whole
from fenceproof.ptx.text import read_json
from fenceproof.report.entries import Entry
from fenceproof.report.identity import identity, protocol_digest
from fenceproof.report.sources import Sources

FORMAT = 1
MAX_BYTES = 16 << 20


@dataclass(frozen=True, slots=True, order=True)
class Key:
    path: str  # the input as the configuration names it; the files within a folder may change their names
    kernel: str
    kind: str
    severity: str
    sites: tuple[str, ...]


@dataclass(frozen=True, slots=True, order=True)
class Item:
    key: Key
    reason: str
    protocol: str = ""  # its digest; a warning changes no verdict, and needs none
    message: str = ""  # for the reader only: the wording may change between releases
    signature: str = ""  # of the kernel; the first release stored only `key.kernel`, which several may share

    def may_mean(self, path: str, entry: Entry) -> bool:
        """Whatever the kernel's parameters are now."""
        if not self.signature:
            return (self.key.path, self.key.kernel) == (path, released_name(entry.result.name))
        return (self.key.path, name_in(self.signature)) == (path, full_name(entry.result.name))


class Ledger:
    """Hands out each item of a baseline once. An item whose signature is among those `present` means that alone."""

    def __init__(self, items: Iterable[Item], present: Collection[tuple[str, str]] = ()) -> None:
        self.unused = list(items)
        self.lapsed: list[Item] = []  # found again, but in a changed protocol
        self.used: list[tuple[Item, Item]] = []  # each with what it would be if it were written now
        self._present = present

    def excuse(self, path: str, entry: Entry) -> Entry:
        meant = [item for item in self.unused if self._means(item, path, entry)]
        if not meant:
            return entry
        accepted = {}
        # The first release named sites by their source wherever that lay.
        unconfined = Sources(entry.result.file, entry.ptx_text, anywhere=True)
        pairs = zip(items_for(path, entry, ""), items_for(path, entry, "", unconfined), strict=True)
        for index, forms in enumerate(pairs):
            alike = [(item, form) for item in meant for form in forms if _fault(item) == _fault(form)]
            if holding := [item for item, form in alike if item.protocol == form.protocol]:
                item = holding[0]
                accepted[index] = item.reason
                self.used.append((item, replace(forms[0], reason=item.reason)))
            elif alike:
                self.lapsed.append(item := alike[0][0])
            else:
                continue
            meant.remove(item)
            self.unused.remove(item)
        return replace(entry, accepted=accepted)

    def _means(self, item: Item, path: str, entry: Entry) -> bool:
        is_anothers = (path, item.signature) in self._present and item.signature != signature(entry.result.name)
        return item.may_mean(path, entry) and not is_anothers


def _fault(item: Item) -> object:
    return item.key.kind, item.key.severity, item.key.sites


def items_for(path: str, entry: Entry, reason: str, sources: Sources | None = None) -> list[Item]:
    """One for each open finding."""
    findings, sources = entry.open_findings, sources or entry.sources
    protocol = protocol_digest(entry.result.coverage, sources) if findings else ""
    return [
        Item(
            Key(path, entry.name, finding.kind, finding.severity, identity(finding, sources)),
            reason,
            protocol if finding.severity == "error" else "",
            finding.message,
            signature(entry.result.name),
        )
        for finding in findings
    ]


def read_baseline(file: Path) -> list[Item]:
    if not os.path.lexists(file):
        return []
    document = read_json(file, MAX_BYTES)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(str(file), None, f"`format` must be {FORMAT}; a later one needs a later fenceproof")
    if not isinstance(document.get("accepted"), list):
        raise InputError(str(file), None, "`accepted` must be a list")
    return [_item(file, number, data) for number, data in enumerate(document["accepted"], 1)]


def write_baseline(file: Path, items: Iterable[Item]) -> None:
    accepted = [
        {"reason": item.reason, "message": item.message, **asdict(item.key), "protocol": item.protocol}
        | ({"signature": item.signature} if item.signature else {})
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
    return Item(found, data["reason"], *(str(data.get(key, "")) for key in ("protocol", "message", "signature")))
