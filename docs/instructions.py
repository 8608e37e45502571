"""Renews the list in instructions.md from the table of instructions: `python docs/instructions.py`."""

import re
from collections import defaultdict
from pathlib import Path

from fenceproof.isa import catalogue
from fenceproof.isa.table import FLOAT, HINTS, INTEGER

PAGE = Path(__file__).with_suffix(".md")
MARKER = "<!-- generated from here on -->"
TITLES = {
    "barriers": "CTA barriers",
    "mbarrier": "mbarriers",
    "fences": "Fences",
    "memory": "Loads, stores and atomics",
    "copies": "Asynchronous copies",
    "tensormap": "Tensor maps",
    "cluster": "Clusters",
    "warp": "Warp collectives",
    "matrix": "Matrices",
    "tcgen05": "Tensor memory",
    "control": "Control, and hints that change nothing",
    "integer": "Integer arithmetic",
    "bits": "Logic and bits",
    "compare": "Comparisons",
    "moves": "Moves and conversions",
    "floats": "Results that are not computed",
}
SETS = {"integer types": INTEGER, "float types": FLOAT, "cache hints": HINTS}
ANYTHING = {r"\w+": "any", r"[\w:]+": "any", r"(?!cc$)[\w:]+": "any but `.cc`"}
PLACEHOLDERS = {r"\d+": "N", r"\d": "N", r"\w+": "*", ".+": "*"}
CHOICE = re.compile(r"\((?P<group>[^()]*)\)(?P<optional>\?)?|\[(?P<letters>[^]]*)]|(?P<letter>\w)\?")


def expand(pattern):
    """The words that match a pattern with no `|` outside its groups."""
    choice = CHOICE.search(pattern)
    if not choice:
        return [pattern]
    if choice["letter"]:
        options = ["", choice["letter"]]
    elif choice["letters"]:
        options = re.sub(r"(\d)-(\d)", lambda r: "0123456789"[int(r[1]) : int(r[2]) + 1], choice["letters"])
    else:
        options = ([""] if choice["optional"] else []) + choice["group"].split("|")
    before, after = pattern[: choice.start()], pattern[choice.end() :]
    return [word for option in options for word in expand(before + option + after)]


def spell(pattern):
    for wildcard, placeholder in PLACEHOLDERS.items():
        pattern = pattern.replace(wildcard, placeholder)
    branches = re.split(r"\|(?![^()]*\))", pattern)
    return [f"`.{word}`" for branch in branches if branch for word in expand(branch)]


def describe(pattern):
    if pattern in ANYTHING:
        return ANYTHING[pattern]
    names = [name for name, members in SETS.items() if members in pattern]
    for name in names:
        pattern = pattern.replace(SETS[name], "")
    return ", ".join([*(f"*{name}*" for name in names), *spell(pattern)])


def page():
    families = {family: defaultdict(list) for family in TITLES}
    for family, opcode, patterns in catalogue():
        groups = "<br>".join(dict.fromkeys(map(describe, patterns))) or "none"
        families.setdefault(family, defaultdict(list))[groups].append(f"`{opcode}`")
    lines = [PAGE.read_text().partition(MARKER)[0] + MARKER, "", "| set | modifiers |", "|---|---|"]
    lines += [f"| *{name}* | {', '.join(spell(members))} |" for name, members in SETS.items()]
    for family, rows in families.items():
        lines += ["", f"### {TITLES.get(family, family)}", "", "| instruction | modifiers |", "|---|---|"]
        lines += [f"| {', '.join(opcodes)} | {groups} |" for groups, opcodes in rows.items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
