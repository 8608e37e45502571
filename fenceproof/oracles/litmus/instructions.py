"""Reads one cell of a litmus test's table."""

from __future__ import annotations

import re

from fenceproof.oracles.exact.events import GENERIC, Scope
from fenceproof.oracles.litmus.syntax import Instruction, Operand

NAME = r"[A-Za-z_]\w*"
NUMBER = r"-?(?:0[xX][0-9a-fA-F]{1,16}|[0-9]{1,20})"

_LOADS = {"ld": GENERIC, "suld": "surface", "tld": "texture", "cold": "constant"}
_STORES = {"st": GENERIC, "sust": "surface"}
_ATOMICS = {"atom": GENERIC, "suatom": "surface", "red": GENERIC, "sured": "surface"}
_SCOPES = {"cta": Scope.CTA, "cluster": Scope.CLUSTER, "gpu": Scope.GPU, "sys": Scope.SYS}
_ARITHMETIC = ("add", "sub", "mul", "div", "and", "or", "xor", "min", "max")
_BRANCHES = ("beq", "bne", "blt", "ble", "bgt", "bge")
_PROXY_FENCES = ("alias", "surface", "texture", "constant", "async")


def number(text: str) -> int:
    return int(text, 16 if "x" in text.lower() else 10)


def read_instruction(text: str, line: int) -> Instruction:
    """Raises ValueError with the cause."""
    opcode, *rest = text.split(None, 1)
    operands = [part.strip().removeprefix("[").removesuffix("]").strip() for part in rest[0].split(",")] if rest else []
    base, *modifiers = opcode.split(".")

    def take(shape: str) -> tuple[str | None, str, tuple[Operand, ...]]:
        """`shape` has a letter for each operand: r a result, m memory, l a label, v a value."""
        if len(operands) != len(shape):
            raise ValueError(f"`{opcode}` takes {len(shape)} operands, not {len(operands)}")
        result, target, values = None, "", list[Operand]()
        for letter, operand in zip(shape, operands, strict=True):
            if letter == "v" and re.fullmatch(NUMBER, operand):
                values.append(number(operand))
            elif not re.fullmatch(f"%?{NAME}", operand):
                wanted = {"r": "a register", "m": "a location", "l": "a label", "v": "a register or a number"}[letter]
                raise ValueError(f"`{opcode}` needs {wanted} in place of `{operand}`")
            elif letter == "v":
                values.append(operand)
            elif letter == "r":
                result = operand
            else:
                target = operand
        return result, target, tuple(values)

    def build(
        kind: str, shape: str, operator: str = "", strengths: tuple[str, ...] = (), proxy: str = GENERIC
    ) -> Instruction:
        result, target, values = take(shape)
        rest = [modifier for modifier in modifiers if modifier != operator]
        semantics, scope = _strength(opcode, rest, strengths) if strengths else ("weak", Scope.THREAD)
        return Instruction(kind, line, operator, result, values, target, semantics, scope, proxy)

    if opcode in ("ld", "mov"):
        return build("compute", "rv", "mov")
    if opcode in _ARITHMETIC:
        return build("compute", "rvv", opcode)
    if opcode in _BRANCHES or opcode == "goto":
        return build("branch", "l" if opcode == "goto" else "vvl", opcode)
    if base in _LOADS:
        return build("load", "rm", "", ("weak", "relaxed", "acquire", "volatile"), _LOADS[base])
    if base in _STORES:
        return build("store", "mv", "", ("weak", "relaxed", "release", "volatile"), _STORES[base])
    if base in _ATOMICS:
        operator = next((modifier for modifier in modifiers if modifier in (*_ARITHMETIC, "exch", "cas")), None)
        if operator is None:
            raise ValueError(f"`{opcode}` lacks an operation, such as add, sub, exch or cas")
        kind, shape = ("atom", "rmv") if base.endswith("atom") else ("red", "mv")
        strengths = ("relaxed", "acquire", "release", "acq_rel")
        return build(kind, shape + "v" * (operator == "cas"), operator, strengths, _ATOMICS[base])
    if opcode in (f"fence.proxy.{proxy}" for proxy in _PROXY_FENCES):
        return build("proxy-fence", "", opcode)
    if base == "fence":
        return build("fence", "", "", ("acq_rel", "sc", "acquire", "release"))
    if match := re.fullmatch(r"bar(?:rier)?(?:\.cta)?\.(sync|arrive)", opcode):
        barrier = build(match[1], "v" * min(max(len(operands), 1), 3))
        if isinstance(barrier.operands[0], str):
            raise ValueError("the instance of a barrier must be a number")
        return barrier
    raise ValueError(f"unknown instruction `{opcode}`")


def _strength(opcode: str, modifiers: list[str], allowed: tuple[str, ...]) -> tuple[str, Scope]:
    """The first allowed semantics is the default."""
    strengths = [modifier for modifier in modifiers if modifier in allowed]
    scopes = [_SCOPES[modifier] for modifier in modifiers if modifier in _SCOPES]
    if unknown := [modifier for modifier in modifiers if modifier not in (*allowed, *_SCOPES)]:
        raise ValueError(f"`{opcode}` cannot be `.{unknown[0]}`; it takes one of: {', '.join(allowed)}")
    if len(strengths) > 1 or len(scopes) > 1:
        raise ValueError(f"`{opcode}` has two scopes or two semantics")
    semantics = strengths[0] if strengths else allowed[0]
    if semantics == "weak":
        return semantics, Scope.THREAD
    if semantics == "volatile":
        return "relaxed", Scope.SYS
    if not scopes and allowed[0] != "relaxed":
        raise ValueError(f"`{opcode}` needs a scope: one of {', '.join(_SCOPES)}")
    return semantics, scopes[0] if scopes else Scope.GPU
