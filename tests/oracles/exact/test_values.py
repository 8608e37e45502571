"""Folding and simplification must agree with what Z3 makes of the plain expression."""

from hypothesis import given, settings
from hypothesis import strategies as st

from fenceproof.oracles.exact.formula import Formula
from fenceproof.oracles.exact.program import values as v
from fenceproof.oracles.exact.program.printing import Printer
from fenceproof.oracles.exact.solving import Solver

BITS = 8
OPERATORS = [
    "bvadd",
    "bvsub",
    "bvmul",
    "bvand",
    "bvor",
    "bvxor",
    "bvudiv",
    "bvurem",
    "bvsdiv",
    "bvsrem",
    "bvshl",
    "bvlshr",
    "bvashr",
]
leaves = st.sampled_from(["any", "small", "high", "table", 0, 1, 3, 127, 128, 255]) | st.integers(0, 255)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.tuples(st.sampled_from(OPERATORS), inner, inner)
        | st.tuples(st.sampled_from(v.COMPARISONS), inner, inner, inner, inner)
        | st.tuples(st.sampled_from(["zero_extend", "sign_extend"]), inner)
    ),
    max_leaves=8,
)
SOLVER = Solver(None, None)


def build(tree, symbols, term):
    """The simplified value, and the text of the expression as it stands."""
    if not isinstance(tree, tuple):
        value = symbols.get(tree, tree)
        return value, term(value, BITS)
    operator, (values, texts) = tree[0], zip(*(build(part, symbols, term) for part in tree[1:]), strict=True)
    if operator in OPERATORS:
        return v.apply(operator, *values, BITS), f"({operator} {' '.join(texts)})"
    if operator in v.COMPARISONS:
        test = v.apply(operator, *values[:2], BITS)
        return v.select(test, *values[2:], BITS), f"(ite ({operator} {' '.join(texts[:2])}) {' '.join(texts[2:])})"
    wide = v.resize(values[0], BITS, 16, operator == "sign_extend")
    return v.resize(v.apply("bvlshr", wide, 4, 16), 16, BITS), f"((_ extract 11 4) ((_ {operator} 8) {texts[0]}))"


@settings(max_examples=400)
@given(trees)
def test_a_simplified_value_equals_its_expression(tree):
    table = v.select(v.holds(v.symbol(1)), 2, 200, BITS)
    symbols = {"any": v.symbol(BITS), "small": v.symbol(BITS, 1, 9), "high": v.symbol(BITS, 120, 250), "table": table}
    term = Printer(formula := Formula())
    value, text = build(tree, symbols, term)
    simplified, plain = term(value, BITS), formula.name(text, f"(_ BitVec {BITS})")
    low, high = (term(bound, BITS) for bound in v.bounds(value))
    assert not SOLVER.satisfiable(
        formula, f"(or (distinct {simplified} {plain}) (bvult {plain} {low}) (bvugt {plain} {high}))"
    )
    model = SOLVER.model(formula, [], [plain, *term.symbols.values()])
    assert v.evaluate(value, {symbol: model[name] for symbol, name in term.symbols.items()}) == model[plain]


def test_the_sides_of_a_branch_join_to_their_guard():
    guard, test = (v.apply("bvult", v.symbol(32), 5, 32) for _ in range(2))
    assert v.either(v.both(guard, test), v.both(guard, v.negate(test))) is guard
