"""Gives each scratch value a register of its own, as compilers do. The engines' shortcuts often apply only then."""

import re

SCRATCH = {"pred": "pq", "b32": "abxy", "b64": "g"}  # no value in these outlives its line
_NAME = re.compile(rf"%[{''.join(SCRATCH.values())}]\b")
_RESULT = re.compile(r"\b[a-z][\w.:]* (%\w+|\{%\w+, %\w+\}),")


def with_fresh_registers(lines):
    """The lines, behind the declaration of the new registers."""
    renamed, count = [], 0
    for line in lines:
        current, instructions = {}, []
        for instruction in line.split(";"):
            result = _RESULT.search(instruction)
            start, end = result.span(1) if result else (0, 0)
            guard, sources = _rename(instruction[:start], current), _rename(instruction[end:], current)
            for name in _NAME.findall(instruction[start:end]):
                current[name], count = f"{name}{count}", count + 1
            instructions.append(guard + _rename(instruction[start:end], current) + sources)
        renamed.append(";".join(instructions))
    declarations = (f".reg .{kind} %{name}<{count}>;" for kind, names in SCRATCH.items() for name in names)
    return [" ".join(declarations), *renamed]


def _rename(text, current):
    return _NAME.sub(lambda name: current.get(name[0], name[0]), text)
