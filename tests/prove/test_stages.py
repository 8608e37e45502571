from fenceproof.prove import stages


def test_a_pass_is_charged_without_those_inside_it_and_while_it_runs(monkeypatch):
    monkeypatch.setattr(stages.time, "monotonic", iter([0, 1, 3, 7, 15, 31]).__next__)
    clock = stages.Stages()
    with clock.timing("outer"), clock.timing("inner"):
        meanwhile = clock.seconds
    final = clock.seconds
    monkeypatch.undo()
    assert (meanwhile, final) == ({"outer": 1, "inner": 2}, {"outer": 9, "inner": 6})
