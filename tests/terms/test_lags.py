"""A cursor that has moved on by a count is a table with a lag."""

from fenceproof.terms import algebra as t
from fenceproof.terms.facts import Facts
from fenceproof.terms.lags import simplest_table
from fenceproof.terms.term import atom
from fenceproof.terms.turns import lagging, table, turn_symbol

COUNT, TURN = atom("input", (), 0, 1 << 20, "count"), turn_symbol(0, 10)


def test_a_stage_that_a_count_has_moved_lags_by_it():
    stages = table(TURN, [t.mod(t.add(COUNT, position), 5) for position in range(10)])
    assert lagging(simplest_table(Facts(), stages)).choices[:5] == (0, 1, 2, 3, 4)


def test_a_table_whose_bounds_allow_countless_impossible_values_is_left_as_it_is():
    def laps(position):
        return t.sub(t.div(t.add(t.scale(COUNT, 4), position), 5), t.scale(t.div(t.add(t.scale(COUNT, 2), 1), 5), 2))

    loose = table(TURN, [laps(position) for position in range(10)])
    assert simplest_table(Facts(), loose) is loose
