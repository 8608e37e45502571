"""Values that are moved until they meet some conditions spare a query, and never change its answer."""

from expressions import Pool, seeded

from fenceproof.prove.nudging import Points
from fenceproof.prove.queries import TermSolver
from fenceproof.smt import Z3Session
from fenceproof.terms import algebra as t
from fenceproof.terms.term import atom, forget


@seeded(60)
def test_the_solver_agrees_with_every_point(seed):
    pool = Pool(seed, threads=1).grow(10)
    points, conditions = Points(), []
    for _ in range(4):
        conditions.append(pool.truth().term)
        if points.meeting(conditions) is not None:
            solver = TermSolver(Z3Session())
            solver._point_for = lambda _: None
            assert solver.example(conditions) is not None


def test_a_path_of_branches_needs_no_query_until_it_is_impossible():
    forget()
    x, y = (atom("input", (), 0, 1 << 30, name) for name in "xy")
    path = [t.less(1000, x), t.less(t.add(x, 7), y), t.less(y, 2000)]
    solver = TermSolver(Z3Session())
    assert all(solver.example(path[:length]) is not None for length in (1, 2, 3))
    assert solver.session.queries == 0
    assert solver.example([*path, t.less(1995, x)]) is None
    assert solver.session.queries == 1


def test_a_function_has_one_result_for_equal_operands():
    forget()
    x, y = (atom("input", (), 0, 9, name) for name in "xy")
    differ = t.less(*(atom("opaque", (value,), 0, 9, ("f", 0)) for value in (x, y)))
    assert Points().meeting([t.less(x, y), differ]) is not None
    assert Points().meeting([t.equal(x, y), differ]) is None
