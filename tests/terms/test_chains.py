"""A chain of choices on one small number is a line, if its results are evenly spaced."""

import pytest

from fenceproof.terms import algebra as t
from fenceproof.terms.chains import as_line
from fenceproof.terms.rewrite import substitute
from fenceproof.terms.term import atom


@pytest.mark.parametrize(("results", "is_line"), [((5, 13, 21, 29), True), ((5, 13, 21, 30), False)])
def test_it_keeps_its_value(results, is_line):
    size = atom("input", (), 0, 1000, "size")
    left, chain = t.mod(size, 4), results[-1]
    for number in (2, 1, 0):
        chain = t.select(t.equal(left, number), results[number], chain)
    line = as_line(chain)
    assert (line == t.add(t.scale(left, 8), 5)) == is_line
    assert tuple(substitute(line, {size.parts[0][0]: n}) for n in range(8, 12)) == results
