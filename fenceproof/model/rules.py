"""Reads a file of `models/`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast, get_args

from fenceproof.errors import InputError
from fenceproof.launch.tables import parse_toml
from fenceproof.ptx.text import read_text

FORMAT = 1
SHIPPED = Path(__file__).parent.parent / "models"
Ruling = Literal["fine", "warning", "error"]


class Bridge(NamedTuple):
    """A fence that joins two proxies, in both directions, for the bytes of some spaces."""

    name: str
    fence: str
    proxies: tuple[str, ...]
    spaces: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    bridges: tuple[Bridge, ...]
    rulings: Mapping[str, Ruling]  # by the name of a contested pattern
    summaries: Mapping[str, str]

    def as_assumption(self, rule: str) -> str:
        return f"{self.summaries[rule]} (`{rule}`)"

    def spaces_bridged(self, fence: str, proxy: str) -> frozenset[str]:
        """The spaces in which `fence` joins `proxy` with the generic one."""
        return frozenset(s for b in self.bridges if b.fence == fence and proxy in b.proxies for s in b.spaces)


def load_model(name: str = "default") -> Model:
    """A shipped model by name, or a user's file by path."""
    shipped = {path.stem: path for path in SHIPPED.glob("*.toml")}
    path = shipped.get(name, Path(name))
    if not path.is_file():
        raise InputError(name, None, f"no such model; give a file or one of: {', '.join(sorted(shipped))}")
    try:
        data = dict(parse_toml(read_text(path), str(path)).entries)
        if data.get("format") != FORMAT:
            raise ValueError(f"`format` must be {FORMAT}")
        if "extends" in data and data["extends"] not in list(shipped):
            raise ValueError(f"`extends` must be one of: {', '.join(sorted(shipped))}")
        # A file says how it differs from a shipped model, so it still opens when a release adds a pattern.
        base = None if path == shipped["strict"] else load_model(data.get("extends", "strict"))
        return _build(path.stem, data, base)
    except KeyError as error:
        raise InputError(str(path), None, f"an entry lacks the key {error}") from None
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(str(path), None, str(error)) from None


def _build(name: str, data: dict[str, Any], base: Model | None) -> Model:
    if extra := data.keys() - {"format", "extends", "bridge", "pattern"}:
        raise ValueError(f"unknown key `{min(extra)}`")
    bridges = {bridge.name: bridge for bridge in base.bridges} if base else {}
    entries, patterns = data.get("bridge", []), data.get("pattern", {})
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("write each bridge as a table under `[[bridge]]`")
    if not isinstance(patterns, dict) or not all(isinstance(entry, dict) for entry in patterns.values()):
        raise ValueError("write each pattern as a table under `[pattern.NAME]`")
    for entry in entries:
        proxies, spaces = _names(entry, "proxies", base), _names(entry, "spaces", base)
        bridges[entry["name"]] = Bridge(entry["name"], entry["fence"], proxies, spaces)
    rulings, summaries = (dict(base.rulings), dict(base.summaries)) if base else ({}, {})
    for pattern, entry in patterns.items():
        if base and pattern not in rulings:
            raise ValueError(f"unknown pattern `{pattern}`")
        if entry["ruling"] not in get_args(Ruling):
            raise ValueError(f"the ruling of `{pattern}` must be one of: {', '.join(get_args(Ruling))}")
        rulings[pattern] = cast(Ruling, entry["ruling"])
        summaries.setdefault(pattern, entry.get("summary", ""))
    return Model(name, tuple(bridges.values()), rulings, summaries)


def _names(bridge: dict[str, Any], key: str, base: Model | None) -> tuple[str, ...]:
    """A misspelt name would bridge nothing, so only those that the shipped models use are taken."""
    names = bridge[key]
    if base:
        known = sorted({name for other in base.bridges for name in getattr(other, key)})
        if not isinstance(names, list) or any(name not in known for name in names):
            raise ValueError(f"`{key}` of bridge `{bridge['name']}` must be a list of: {', '.join(known)}")
    return tuple(names)
