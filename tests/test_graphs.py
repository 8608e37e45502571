import pytest

from fenceproof import graphs
from fenceproof.graph_process import GraphProcess
from fenceproof.run.pool import run_alone

EDGES = [tuple(pair) for pair in "ab ac bd cd db de xy".split()]  # noqa: SIM905


def answers():
    return (
        graphs.strong_components(EDGES),
        graphs.weak_components(EDGES),
        graphs.preorder(EDGES, "c"),
        graphs.postorder(EDGES, "c"),
        graphs.dominators(EDGES, "a"),
    )


def test_answers_name_the_nodes():
    strong, weak, preorder, postorder, dominators = answers()
    assert strong[:4] == [{"e"}, {"b", "d"}, {"c"}, {"a"}]
    assert weak == [set("abcde"), set("xy")]
    assert (preorder, postorder) == (list("cdbe"), list("bedc"))
    assert dominators == {"b": "a", "c": "a", "d": "a", "e": "d"}


def test_a_graph_may_have_no_edge():
    assert (graphs.strong_components([]), graphs.preorder([], "a"), graphs.dominators([], "a")) == ([], ["a"], {})


@pytest.mark.parametrize("fails", [False, True])
def test_another_process_answers_or_the_worker_ends(fails, monkeypatch):
    expected = answers()
    if fails:
        monkeypatch.setattr(graphs, "solve", None)
    process = GraphProcess()
    monkeypatch.setattr(graphs, "_solver", None)

    def work(send):
        process.connect()
        send(answers())

    received, ending = run_alone(work, 60, 1000)
    process.close()
    assert (received, ending.how) == (([], "crash") if fails else ([expected], "done"))
