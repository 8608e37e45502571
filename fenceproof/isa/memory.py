"""Loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from fenceproof.isa.bits import logic
from fenceproof.isa.effects import Access, BulkZero, Effect, Order, Scope, Unknown
from fenceproof.isa.floats import uninterpreted
from fenceproof.isa.integer import greatest, least, reader
from fenceproof.isa.table import FLOAT, HINTS, INTEGER, SCOPE, SHARED, Decoded, instruction
from fenceproof.terms import algebra as t
from fenceproof.terms.term import Value

TEXTURE_READS = ("tex", "tld4", "txq")
_SPACES = f"global|local|const|param|param::entry|{SHARED}"
_TYPES = f"{INTEGER}|{FLOAT}|b128"


def order_of(op: Decoded, sem: str, scope: Scope) -> Order:
    sem = op["sem"] or sem
    if sem == "weak":
        return Order()
    scope = Scope.GPU if sem == "volatile" else op.scope(scope)
    system = sem == "volatile" or op["scope"] == "sys" or (op.name.startswith("multimem") and not op["scope"])
    return Order(scope, sem in ("acquire", "acq_rel", "sc"), sem in ("release", "acq_rel", "sc"), system)


@instruction(
    "ld", "ldu", sem="weak|volatile|relaxed|acquire", scope=SCOPE, space=_SPACES, read_only="nc", vector="v[248]",
    type=_TYPES, ignored=f"{HINTS}|mmio",
)  # fmt: skip
def load(op: Decoded) -> Effect:
    results = op.write(op.operands[0])
    return Access(
        op.address(op.operands[1], op["space"]),
        op.bits() // 8,
        len(results),
        order_of(op, "weak", Scope.GPU),
        results=results,
        signed=op["type"].startswith("s"),
        volatile=op["sem"] == "volatile",
        read_only=bool(op["read_only"]) or op.name == "ldu",
    )


@instruction(
    "st", sem="weak|volatile|relaxed|release", scope=SCOPE, space=f"global|local|param|{SHARED}", vector="v[248]",
    type=_TYPES, ignored=f"{HINTS}|mmio",
)  # fmt: skip
def store(op: Decoded) -> Effect:
    if op["space"] == "param":
        return Effect()  # an argument of a call that was not inlined; the call itself is judged
    values, ref = op.data(op.operands[1]), op.address(op.operands[0], op["space"])
    order = order_of(op, "weak", Scope.GPU)
    return Access(ref, op.bits() // 8, len(values), order, values=values, volatile=op["sem"] == "volatile")


def _update(op: Decoded) -> Callable[..., Value]:
    name, bits = op["operation"], op.bits()
    if op["type"][0] not in "bsu" or op["type"].startswith("bf"):
        return uninterpreted(f"{name}.{op['type']}", bits)
    number = reader(op["type"], bits)
    updates: dict[str, Callable[..., Value]] = {
        "add": t.add,
        "min": lambda old, a: least(number(old), number(a)),
        "max": lambda old, a: greatest(number(old), number(a)),
        "exch": lambda old, a: a,
        "cas": lambda old, a, b: t.select(t.equal(number(old), number(a)), b, old),
        "inc": lambda old, a: t.when(t.less(number(old), number(a)), t.add(old, 1)),
        "dec": lambda old, a: t.select(
            t.either(t.equal(number(old)), t.less(number(a), number(old))), a, t.sub(old, 1)
        ),
    }
    return updates.get(name) or logic(name, bits)


@instruction(
    "atom", "red", sem="relaxed|acquire|release|acq_rel", scope=SCOPE, space=f"global|{SHARED}",
    operation="add|min|max|exch|cas|inc|dec|and|or|xor", vector="v[248]", type=_TYPES, ignored=f"{HINTS}|noftz",
)  # fmt: skip
def atomic(op: Decoded) -> Effect:
    results = op.write(op.operands[0]) if op.name == "atom" else ()
    address, *operands = op.operands[op.name == "atom" :]
    conditional = op["operation"] == "cas"
    return Access(
        op.address(address, op["space"]),
        op.bits() // 8,
        int(op["vector"][1:] or 1),
        order_of(op, "relaxed", Scope.GPU),
        results=results,
        values=op.data(*operands[: 1 + conditional]),
        signed=op["type"].startswith("s"),
        update=_update(op),
        conditional=conditional,
    )


@instruction(
    "multimem.ld_reduce", "multimem.st", "multimem.red", sem="weak|relaxed|acquire|release", scope=SCOPE,
    space="global", operation="add|min|max|and|or|xor", vector="v[248]", type=_TYPES, ignored=r"acc::\w+",
)  # fmt: skip
def on_every_gpu(op: Decoded) -> Effect:
    effect = {"multimem.ld_reduce": load, "multimem.st": store, "multimem.red": atomic}[op.name](op)
    assert isinstance(effect, Access)
    return replace(effect, ref=effect.ref._replace(space="global"), multicast=True)


@instruction("st.bulk", space="shared::cta", ignored="weak")
def zero_bytes(op: Decoded) -> Effect:
    return BulkZero(op.address(op.operands[0], op["space"]), op.read(op.operands[1]))


@instruction(*TEXTURE_READS, ignored=r"\w+")
def texture(op: Decoded) -> Effect:
    return Unknown(op.write(op.operands[0]))
