"""A cursor that has moved on by a count is a table with a lag."""

from fenceproof.terms import algebra as t
from fenceproof.terms import lags
from fenceproof.terms.facts import Facts
from fenceproof.terms.lags import simplest_table
from fenceproof.terms.path import Path
from fenceproof.terms.term import atom
from fenceproof.terms.turns import lagging, table, turn_symbol

COUNT, TURN = atom("input", (), 0, 1 << 20, "count"), turn_symbol(0, 10)


def test_a_stage_that_a_count_has_moved_lags_by_it():
    stages = table(TURN, [t.mod(t.add(COUNT, position), 5) for position in range(10)])
    assert lagging(simplest_table(Facts(), stages)).choices[:5] == (0, 1, 2, 3, 4)


def test_the_search_for_a_lag_gives_up_among_impossible_values(monkeypatch):
    paths = []
    monkeypatch.setattr(lags, "Path", lambda *given: paths.append(None) or Path(*given))
    count = atom("input", (), 0, 250, "a small count")

    def laps(position):
        whole = t.div(t.add(t.scale(count, 4), position), 5)
        return t.sub(whole, t.scale(t.div(t.add(t.scale(count, 2), 1), 5), 2))

    loose = table(TURN, [laps(position) for position in range(10)])
    assert simplest_table(Facts(), loose) is loose
    assert 0 < len(paths) < 1000
