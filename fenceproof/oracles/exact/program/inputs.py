"""What a launch leaves open, as symbols: parameters, the contents of memory, and values that we do not compute."""

from __future__ import annotations

from collections.abc import Hashable
from functools import reduce

from fenceproof.errors import Undecided
from fenceproof.launch.types import Expression, Field, Launch, Param, ParamKey
from fenceproof.oracles.exact.program import values as v
from fenceproof.oracles.exact.program.arithmetic import field, pack
from fenceproof.oracles.exact.program.operations import Region, Span
from fenceproof.oracles.exact.program.values import Term, Value

MAX_ENUMERATED = 9


class Inputs:
    def __init__(self, launch: Launch) -> None:
        self.constraints: list[Value] = []
        self.choices: set[Term] = set()  # the bits that pick a value of a parameter with few values
        self.parameters: dict[ParamKey, tuple[int, Value]] = {}  # with their sizes
        self.memory: dict[Span, Value] = {}
        self.approximations: dict[Term, int] = {}  # with their PTX lines
        self._opaque: dict[Hashable, Value] = {}
        self._launch = launch
        for key, param in launch.params.items():
            if param.buffer is None:
                self.parameters[key] = param.size, self._ranged(param)
        for relation in launch.relations:
            bits = self._width(relation) + 2
            self.constraints.append(v.negate(v.apply("=", self._wide(relation, bits), 0, bits)))

    def parameter(self, key: ParamKey, size: int) -> Value:
        """Bytes of a parameter, whichever way the spec and earlier loads have cut it up."""
        if key in self.parameters and self.parameters[key][0] == size:
            return self.parameters[key][1]
        owners = [self._owner(key[0], offset) for offset in range(key[1], key[1] + size)]
        if not any(owners):
            self.parameters[key] = size, v.symbol(8 * size)
            return self.parameters[key][1]
        pieces = []
        for offset, owner in enumerate(owners, key[1]):
            width, value = self.parameters[owner] if owner else (1, self.parameter((key[0], offset), 1))
            pieces.append(field(value, 8 * width, 8 * (offset - owner[1]) if owner else 0, 8))
        return pack(pieces, 8)

    def contents(self, span: Span, line: int, written: bool = False) -> Value:
        """What global memory holds at launch."""
        entries = v.cases(span.offset)
        if span.region.contents is not None and not written:
            return self.opaque(span, 8 * span.size, line)  # a variable that only the host writes
        if entries is None:
            buffer = span.region.buffer
            if buffer and buffer.fill is not None and not buffer.words:
                return int.from_bytes(bytes([buffer.fill & 255]) * span.size)
            return self.opaque(span, 8 * span.size, line)
        result = self._word(span.region, entries[0][0], span.size)
        for offset, condition in entries[1:]:
            result = v.select(condition, self._word(span.region, offset, span.size), result, 8 * span.size)
        return result

    def opaque(self, key: Hashable | None, bits: int, line: int) -> Value:
        """A value that we do not compute. Equal keys give the same one."""
        if key is None or key not in self._opaque:
            term = v.symbol(bits)
            self.approximations[term] = line
            self._opaque[key] = v.holds(term) if bits == 1 else term
        return self._opaque[key]

    def _word(self, region: Region, offset: int, size: int) -> Value:
        known = [_known_byte(region, position) for position in range(offset, offset + size)]
        if None not in known:
            return int.from_bytes(bytes(byte or 0 for byte in known), "little")
        if any(byte is not None for byte in known):
            return pack([self._word(region, position, 1) for position in range(offset, offset + size)], 8)
        return self.memory.setdefault(Span(region, offset, size), v.symbol(8 * size))

    def _owner(self, position: int, offset: int) -> ParamKey | None:
        found = (
            key for key, (size, _) in self.parameters.items() if key[0] == position and 0 <= offset - key[1] < size
        )
        return next(found, None)

    def _ranged(self, param: Param) -> Value:
        bits, step = 8 * param.size, param.multiple_of
        first = -(-param.low // step) * step
        count = (param.high - first) // step + 1
        if count <= 0:
            raise Undecided(f"no value of parameter {param.name} satisfies the spec")
        if count <= MAX_ENUMERATED:
            value: Value = (first + (count - 1) * step) % (1 << bits)
            for index in reversed(range(count - 1)):
                self.choices.add(choice := v.symbol(1))
                value = v.select(v.holds(choice), (first + index * step) % (1 << bits), value, bits)
            return value
        if first >= 0 and step == 1:
            return v.symbol(bits, first, param.high)
        scaled = v.apply("bvmul", v.symbol(bits, 0, count - 1), step, bits)
        return v.apply("bvadd", scaled, first % (1 << bits), bits)

    def _width(self, expression: Expression) -> int:
        """Bits that hold the magnitude of every part of `expression`, so that nothing wraps."""
        if isinstance(expression, int):
            return expression.bit_length()
        if isinstance(expression, Field):
            param = self._launch.params[expression.key]
            return max(param.low.bit_length(), param.high.bit_length())
        widths = [self._width(operand) for operand in expression.operands]
        return sum(widths) + 1 if expression.operator == "*" else max(widths) + len(widths)

    def _wide(self, expression: Expression, bits: int) -> Value:
        if isinstance(expression, int):
            return expression % (1 << bits)
        if isinstance(expression, Field):
            size, value = self.parameters[expression.key]
            return v.resize(value, 8 * size, bits, self._launch.params[expression.key].low < 0)
        operator, operands = expression.operator, [self._wide(operand, bits) for operand in expression.operands]
        if operator in ("+", "-", "*"):
            op = {"+": "bvadd", "-": "bvsub", "*": "bvmul"}[operator]
            return reduce(lambda a, b: v.apply(op, a, b, bits), operands if len(operands) > 1 else [0, *operands])
        if operator in ("//", "%"):
            a, b = operands
            remainder = v.apply("bvurem", v.apply("bvadd", v.apply("bvsrem", a, b, bits), b, bits), b, bits)
            return remainder if operator == "%" else v.apply("bvsdiv", v.apply("bvsub", a, remainder, bits), b, bits)
        return v.select(_truth(operator, operands, bits), 1, 0, bits)


def _truth(operator: str, operands: list[Value], bits: int) -> Value:
    if operator in ("and", "or", "not"):
        false = [v.apply("=", operand, 0, bits) for operand in operands]
        return {"and": v.negate(v.some(false)), "or": v.some(map(v.negate, false)), "not": false[0]}[operator]
    a, b = operands if operator in ("<", ">=") else reversed(operands)
    truth = v.apply("=" if operator in ("==", "!=") else "bvslt", a, b, bits)
    return v.negate(truth) if operator in ("!=", ">=", "<=") else truth


def _known_byte(region: Region, offset: int) -> int | None:
    if region.contents is not None:
        return region.contents[offset] if offset < len(region.contents) else 0
    if region.buffer is None:
        return None
    for start, word in region.buffer.words.items():
        if 0 <= offset - start < 4:
            return word >> 8 * (offset - start) & 255
    return None if region.buffer.fill is None else region.buffer.fill & 255
