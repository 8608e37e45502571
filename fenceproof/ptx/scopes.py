"""Name resolution. A name of a nested `{ }` scope or of an inlined call gets a suffix `#N`, which PTX cannot spell."""

from __future__ import annotations

import re
from collections.abc import Mapping

from fenceproof.ptx.declarations import TYPE_BITS, split_declaration
from fenceproof.ptx.syntax import Immediate, Operand, Register, Sink, Symbol, Vector
from fenceproof.ptx.text import Malformed, excerpt

_SPECIAL_VECTOR = r"%(?:n?tid|n?ctaid|n?clusterid|cluster_n?ctaid)"
_SPECIAL = re.compile(
    rf"{_SPECIAL_VECTOR}\.[xyzw]|%(?:laneid|n?warpid|n?smid|gridid|is_explicit_cluster|cluster_n?ctarank"
    r"|lanemask_(?:eq|le|lt|ge|gt)|clock(?:64|_hi)?|pm[0-7](?:_64)?|envreg\d\d?|globaltimer(?:_lo|_hi)?"
    r"|reserved_smem_offset_\w+|(?:total|aggr|dynamic)_smem_size|current_graph_exec)"
)
_COMPONENTS = "xyzw4567"
_COLOURS = str.maketrans("rgba", "xyzw")


def written_name(name: str) -> str:
    """A register, label or variable as the PTX text spells it."""
    return name.partition("#")[0]


class Scope:
    def __init__(self, parent: Scope | None, suffix: str, used_registers: dict[str, int]) -> None:
        self.parent, self.suffix = parent, suffix
        self.used_registers = used_registers
        self.symbols: dict[str, str] = {}  # variables, functions and labels, to their unique names
        self.element_bytes: dict[str, int] = {}  # of arrays, by unique name
        self.decoded: dict[str, Operand] = {}  # by the operand's text; a new declaration empties it
        self._registers: dict[str, tuple[int, int]] = {}  # bits and lanes
        self._families: dict[str, tuple[int, int, int]] = {}  # `%r<N>`: N, bits and lanes

    def nested(self, suffix: str) -> Scope:
        scope = Scope(self, suffix, self.used_registers)
        scope.element_bytes = self.element_bytes
        return scope

    def declare_symbol(self, name: str) -> str:
        if name in self.symbols:
            raise Malformed(f"`{name}` is declared twice")
        hides_module_name = not self.suffix and self.parent is not None and name in self.parent.symbols
        self.symbols[name] = name + ("#0" if hides_module_name else self.suffix)
        self.decoded.clear()
        return self.symbols[name]

    def declare_registers(self, declaration: str) -> None:
        qualifiers, declarators = split_declaration(declaration)
        shape = TYPE_BITS[qualifiers.type], qualifiers.lanes
        for declarator in declarators:
            if declarator.dimensions:
                raise Malformed(f"the register `{declarator.name}` cannot be an array")
            if declarator.copies is None:
                self._registers[declarator.name] = shape
            else:
                self._families[declarator.name] = (declarator.copies, *shape)
        self.decoded.clear()

    def resolve(self, text: str) -> Operand:
        """What `name` or `name.component` stands for here."""
        name, _, component = text.partition(".")
        scope: Scope | None = self
        while scope:
            if shape := scope._registers.get(name):
                return self._register(name, component, scope.suffix, *shape)
            if member := _member(scope._families, name):
                return self._register(member[0], component, scope.suffix, *member[1:])
            if text in scope.symbols:
                return Symbol(scope.symbols[text])
            scope = scope.parent
        if _SPECIAL.fullmatch(text):
            return Register(text)
        if re.fullmatch(_SPECIAL_VECTOR, text):
            return Vector(tuple(Register(f"{text}.{axis}") for axis in "xyzw"))
        if text in ("_", "WARP_SZ"):
            return Sink() if text == "_" else Immediate(32)
        raise Malformed(
            f"{excerpt(text)} is not a declared {'register' if text[0] == '%' else 'register, variable or label'}"
        )

    def _register(self, name: str, component: str, suffix: str, bits: int, lanes: int) -> Operand:
        if lanes > 1 and not component:
            return Vector(tuple(self._register(name, each, suffix, bits, lanes) for each in _COMPONENTS[:lanes]))
        if component:
            component = component.translate(_COLOURS)
            if lanes == 1 or len(component) > 1 or component not in _COMPONENTS[:lanes]:
                raise Malformed(f"the register `{name}` has no such component")
            name = f"{name}.{component}"
        self.used_registers[name + suffix] = bits
        return Register(name + suffix)


def _member(families: Mapping[str, tuple[int, int, int]], name: str) -> tuple[str, int, int] | None:
    """Its name, bits and lanes. To ptxas, `%r03` is `%r3`."""
    if not families:
        return None
    # The family's own name may end in digits, as in `%r1<4>`.
    for split in range(max(len(name.rstrip("0123456789")), len(name) - 10), len(name)):
        if (family := families.get(name[:split])) and int(name[split:]) < family[0]:
            return f"{name[:split]}{int(name[split:])}", family[1], family[2]
    return None
