"""The table of instructions against a GPU's answers, on numbers and on symbols that get their values afterwards."""

import gzip
import json
from functools import cache
from random import Random

import pytest
import support
from expressions import EFFORT, to_signed

from fenceproof.isa import Slots, decode
from fenceproof.isa.effects import Collective, Compute
from fenceproof.isa.table import negation
from fenceproof.ptx import parse
from fenceproof.terms import algebra as t
from fenceproof.terms.rewrite import at_thread, substitute
from fenceproof.terms.term import atom, forget, is_concrete, per_thread, span

PROBES = json.loads(gzip.decompress((support.ROOT / "tests/data/hardware.json.gz").read_bytes()))["integers"]
WARP = 32


@cache
def decoded(code, result, *operands):
    widths = {**dict(zip("abce", operands, strict=False)), "d": result}
    registers = " ".join(f".reg .{'pred' if bits == 1 else f'b{bits}'} %{name};" for name, bits in widths.items())
    kernel = parse(
        f".version 9.0\n.target sm_90a\n.address_size 64\n.entry k() {{ {registers} {code} }}", "k.ptx"
    ).entries[0]
    slots = Slots(kernel)
    return slots, [decode(instruction, slots) for instruction in kernel.instructions]


def run(probe, operands):
    """The term that the probe's code leaves in %d, or None if one of its instructions is not computed."""
    slots, ops = decoded(probe["code"], probe["result"], *probe["operands"])
    values = {slots.of(f"%{name}"): value for name, value in zip("abce", operands, strict=False)}

    def read(slot):
        return slots.holds[slot] if isinstance(slots.holds[slot], int) else values[slot]

    for op in ops:
        for effect in [*(negation(*pair) for pair in op.prelude), op.effect]:
            if isinstance(effect, Collective) and effect.function and read(effect.members) % 2**32 == 2**32 - 1:
                results = effect.function((2**32 - 1,), WARP, *map(read, effect.inputs))
            elif isinstance(effect, Compute) and effect.exact:
                results = effect.function(*map(read, effect.inputs))
            else:
                return None
            values.update(zip(effect.results, results if isinstance(results, tuple) else (results,), strict=False))
    return values[slots.of("%d")]


def compare(probes, operands_of):
    """`operands_of` gives the operands for a warp's rows, and how to finish each lane. Counts what was computed."""
    wrong, computed = {}, set()
    for probe in probes:
        forget()
        for first in range(0, len(probe["rows"]), WARP):
            rows = probe["rows"][first : first + WARP]
            for operands, lanes in operands_of(probe, rows):
                if (result := run(probe, operands)) is None:
                    continue
                for lane, binding in lanes:
                    ours = substitute(at_thread(result, lane), binding)
                    if is_concrete(ours):
                        computed.add(probe["code"])
                        if (ours - rows[lane][-1]) % (1 << probe["result"]) or not span(result)[0] <= ours <= span(
                            result
                        )[1]:
                            wrong[probe["code"]] = [hex(x) for x in (*rows[lane], ours)]
    assert not wrong
    return len(computed) / len(probes)


def held(value, bits, form):
    """A register may hold any number that is congruent to its bits."""
    return value if bits == 1 or form == "unsigned" else to_signed(value, bits) + (3 << bits if form == "far" else 0)


@pytest.mark.parametrize("form", ["unsigned", "signed", "far"])
def test_a_number_for_each_lane(form):
    def operands_of(probe, rows):
        columns = [[held(row[i], bits, form) for row in rows] for i, bits in enumerate(probe["operands"])]
        yield list(map(per_thread, columns)), [(lane, {}) for lane in range(WARP)]

    assert compare(PROBES, operands_of) > 0.9


@pytest.mark.parametrize("form", ["unsigned", "signed", "far"])
def test_symbols_and_constants_mixed(form):
    random = Random(form)

    def operands_of(probe, rows):
        for lane in random.choices(range(WARP), k=EFFORT):
            operands, binding = [], {}
            for i, bits in enumerate(probe["operands"]):
                value, low = (
                    held(rows[lane][i], bits, form),
                    held(1 << bits - 1, bits, form) if bits > 1 and form != "unsigned" else 0,
                )
                if random.random() < (0.5 if i else 0.85):
                    operands.append(symbol := atom("input", (), low, low + (1 << bits) - 1, i))
                    binding[symbol.parts[0][0]] = value
                else:
                    operands.append(value)
            yield operands, [(lane, binding)]

    assert compare([probe for probe in PROBES if ".sync" not in probe["code"]], operands_of) > 0.8


def test_collectives_of_a_symbol():
    def operands_of(probe, rows):
        x = atom("input", (), 0, 2**32 - 1, "x")
        columns = [per_thread([row[i] for row in rows]) for i in range(len(probe["operands"]))]
        hide = (
            (lambda a: t.both(a, t.equal(x, 7))) if probe["operands"][:1] == [1] else (lambda a: t.add(a, t.sub(x, 7)))
        )
        yield [*map(hide, columns[:1]), *columns[1:]], [(lane, {x.parts[0][0]: 7}) for lane in range(WARP)]

    assert compare([probe for probe in PROBES if ".sync" in probe["code"]], operands_of) > 0.4
